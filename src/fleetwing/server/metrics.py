"""Prometheus metrics, under vLLM's names. They are read off the engine's tallies when scraped."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import psutil
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from fleetwing.core.output import Stats
from fleetwing.server.service import Service

_HISTOGRAMS = {
    "first_token": ("time_to_first_token_seconds", "From admission to the first token."),
    "token_gap": ("inter_token_latency_seconds", "Between two steps that gave tokens."),
    "per_token": ("request_time_per_output_token_seconds", "A request's mean time for a token."),
    "queue_time": ("request_queue_time_seconds", "From admission to the first step."),
    "total_time": ("e2e_request_latency_seconds", "From admission to the last token."),
    "prompt_size": ("request_prompt_tokens", "A request's prompt tokens."),
    "output_size": ("request_generation_tokens", "A request's generated tokens."),
}


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        me = psutil.Process()
        self._processes = [me, *me.children(recursive=True)]  # Too slow to look for each time.

    def collect(self) -> Iterator[Metric]:
        client, label = self._service.client, [self._service.model]
        stats, tally = client.stats, client.router.tally
        # Requests on their way to the engine are waiting too.
        waiting = max(stats.waiting, len(client.router.open) - stats.running)
        used = stats.slots_in_use / max(1, stats.slots_total)
        memory = _resident_bytes(self._processes)
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Sequences in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Sequences in the queue.", waiting),
            (gauge, "kv_cache_usage_perc", "The cache's share that requests hold, 0 to 1.", used),
            (gauge, "resident_memory_bytes", "Of all the server's processes.", memory),
            (counter, "prompt_tokens", "Prompt tokens read.", tally.prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", tally.generation_tokens),
            (counter, "prefix_cache_queries", "Tokens looked up.", stats.prefix_queried_tokens),
            (counter, "prefix_cache_hits", "Tokens found in the cache.", stats.prefix_hit_tokens),
            (counter, "num_preemptions", "Sequences sent back to the queue.", stats.preemptions),
            *(_draft_figures(stats) if self._service.speculates else ()),
        ):
            family = kind(f"fleetwing:{name}", meaning, labels=["model_name"])
            family.add_metric(label, value)
            yield family
        ended = CounterMetricFamily(
            "fleetwing:request_success",
            "Sequences ended.",
            labels=["model_name", "finished_reason"],
        )
        for reason, count in tally.finished.items():
            ended.add_metric([*label, reason], count)
        yield ended
        for source, (name, meaning) in _HISTOGRAMS.items():
            values = getattr(tally, source)
            bounds = [str(float(f"{bound:g}")) for bound in values.bounds] + ["+Inf"]
            histogram = HistogramMetricFamily(f"fleetwing:{name}", meaning, labels=["model_name"])
            buckets = list(zip(bounds, accumulate(values.counts), strict=True))
            histogram.add_metric(label, buckets, values.total)
            yield histogram


def _draft_figures(stats: Stats) -> Iterator[tuple[Any, str, str, float]]:
    drafts, drafted, accepted = stats.drafts, stats.drafted_tokens, stats.accepted_tokens
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    yield counter, "spec_decode_num_drafts", "Drafts checked.", drafts
    yield counter, "spec_decode_num_draft_tokens", "Tokens in those drafts.", drafted
    yield counter, "spec_decode_num_accepted_tokens", "Drafted tokens that were kept.", accepted
    if drafted:
        rate, length = accepted / drafted, 1 + accepted / drafts
        yield gauge, "spec_decode_draft_acceptance_rate", "Kept over drafted, so far.", rate
        yield gauge, "spec_decode_mean_acceptance_length", "Tokens for each draft, so far.", length


def _resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        try:
            total += process.memory_info().rss
        except psutil.Error:
            continue
    return total
