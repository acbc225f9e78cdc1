"""Sends streamed requests to a server and times what comes back."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
import numpy as np
from tqdm import tqdm

from fleetwing.core.errors import ConfigError

_WORDS = """the of and to in is it that for on with as at by from or be this have not are but all
one time year people way day man world life hand part child eye place work week case point home
water room book word house side kind head friend power hour game line end law car city name team
idea body back face level door art war party result change morning reason air force light tree
river road stone field fire night star boat bird paper table window garden music story"""
_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Workload:
    url: str
    model: str | None
    chat: bool
    num_prompts: int | None
    input_len: int
    output_len: int
    request_rate: float
    extra_body: dict[str, Any]
    seed: int | None
    timeout: float


@dataclass
class Timing:
    chunks: list[float] = field(default_factory=list)  # Seconds from sending to each piece of text.
    total: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


async def measure(
    workload: Workload, levels: list[int], api_key: str | None
) -> tuple[Workload, list[dict[str, Any]]]:
    """The workload with its model resolved, and the figures for each level of concurrency."""
    rng = random.Random(workload.seed)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=workload.timeout),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        read_bufsize=2**20,
    ) as http:
        workload = replace(workload, model=workload.model or await _first_model(http, workload.url))
        warm_up = await _send(http, replace(workload, output_len=4), _prompt(workload, rng))
        if warm_up.error:
            raise ConfigError(f"The first request to {workload.url} failed: {warm_up.error}")
        return workload, [await _run(http, workload, level, rng) for level in levels]


async def _first_model(http: aiohttp.ClientSession, url: str) -> str:
    try:
        async with http.get(f"{url}/models", raise_for_status=True) as reply:
            return (await reply.json())["data"][0]["id"]
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"{url}/models did not list a model: {error}",
            fix="Start the server, or check --base-url and --api-key.",
        ) from None


def _prompt(workload: Workload, rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=workload.input_len))


async def _run(
    http: aiohttp.ClientSession, workload: Workload, level: int, rng: random.Random
) -> dict[str, Any]:
    count, places = workload.num_prompts or 4 * level, asyncio.Semaphore(level)
    prompts = [_prompt(workload, rng) for _ in range(count)]
    rate = workload.request_rate
    arrivals = np.cumsum([0.0] + [rng.expovariate(rate) if rate else 0.0 for _ in prompts[1:]])

    async def request(prompt: str, arrival: float) -> Timing:
        await asyncio.sleep(arrival)
        async with places:
            timing = await _send(http, workload, prompt)
        progress.update()
        return timing

    with tqdm(total=count, desc=f"{level} at once", unit="request", leave=False) as progress:
        began = time.perf_counter()
        timings = await asyncio.gather(*map(request, prompts, arrivals.tolist()))
        return summarize(timings, level, time.perf_counter() - began)


async def _send(http: aiohttp.ClientSession, workload: Workload, prompt: str) -> Timing:
    body: dict[str, Any] = {"model": workload.model, "max_tokens": workload.output_len}
    body |= (
        {"messages": [{"role": "user", "content": prompt}]} if workload.chat else {"prompt": prompt}
    )
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    url = workload.url + ("/chat/completions" if workload.chat else "/completions")
    timing, sent, finished = Timing(), time.perf_counter(), False
    try:
        async with http.post(url, json=body | workload.extra_body) as reply:
            if reply.status != 200:
                return Timing(error=f"status {reply.status}, {(await reply.text())[:300]!r}")
            async for line in reply.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                now, chunk = time.perf_counter() - sent, json.loads(line[5:])
                if chunk.get("error"):
                    return Timing(error=repr(chunk["error"])[:300])
                for choice in chunk.get("choices") or ():
                    said = dict(choice.get("delta") or {}, role=None)
                    if choice.get("text") or any(said.values()):
                        timing.chunks.append(now)
                    finished |= choice.get("finish_reason") is not None
                    timing.total = now
                if usage := chunk.get("usage"):
                    timing.prompt_tokens = usage["prompt_tokens"]
                    timing.output_tokens = usage["completion_tokens"]
    except (aiohttp.ClientError, TimeoutError, ValueError, KeyError, AttributeError) as error:
        return Timing(error=f"{type(error).__name__}: {error}"[:300])
    if not finished:
        return Timing(error="the stream ended without a finish_reason")
    if not timing.prompt_tokens:
        return Timing(error="the server reported no usage, so its tokens cannot be counted")
    return timing


def summarize(timings: list[Timing], level: int, seconds: float) -> dict[str, Any]:
    good = [timing for timing in timings if timing.error is None]
    spoke = [timing for timing in good if timing.chunks]
    samples: dict[str, list[float]] = {
        "first_token_ms": [t.chunks[0] for t in spoke],
        "per_token_ms": [
            (t.total - t.chunks[0]) / (t.output_tokens - 1) for t in spoke if t.output_tokens > 1
        ],
        "gap_ms": [gap for t in spoke for gap in np.diff(t.chunks)],
        "total_ms": [t.total for t in good],
    }
    figures: dict[str, Any] = {
        "concurrency": level,
        "completed": len(good),
        "failed": len(timings) - len(good),
        "errors": sorted({timing.error for timing in timings if timing.error})[:5],
        "seconds": seconds,
        "prompt_tokens": sum(t.prompt_tokens for t in good),
        "output_tokens": sum(t.output_tokens for t in good),
        "requests_per_second": len(good) / seconds,
    }
    for name in ("prompt_tokens", "output_tokens"):
        figures[f"{name}_per_second"] = figures[name] / seconds
    for name, values in samples.items():
        figures[name] = {
            f"p{p}": 1000 * float(np.percentile(values, p)) if values else None
            for p in _PERCENTILES
        }
    return figures
