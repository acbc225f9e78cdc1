"""With --deterministic, no traffic and no setting changes a bit of a reply, even in bfloat16."""

import logging
import os
import random

import pytest
import torch

from fleetwing.core.config import Config
from fleetwing.core.errors import ConfigError
from fleetwing.core.request import Sampling
from fleetwing.engine.engine import Engine
from fleetwing.kernels.cpu.jit.isa import available
from fleetwing.platforms import Platform, Tuning
from tests import hybrids, latent, tiny
from tests.adapters.tuned import Tuned
from tests.models.vision_models import VisionOracle
from tests.pooling import models as pooling
from tests.thread_ranks import engine_on_threads
from tests.traffic import bits, in_traffic

TRIALS = int(os.environ.get("FLEETWING_TEST_TRIALS", "2"))
LENGTH = 128
OPTIONS = {"dtype": "bfloat16", "device": "cpu", "skip_tokenizer_init": True}
OPTIONS |= {"max_model_len": LENGTH, "deterministic": True}


def with_adapters(folder):
    model, more = tiny.build(folder / "base", "mistral", sliding_window=70), {"r": 8}
    tuned = [Tuned(model, folder / "a"), Tuned(model, folder / "b", tiny.VOCAB + 8, **more)]
    return model.folder, {"enable_lora": True}, [None, *(each.adapter for each in tuned)]


def plain(build, *args, **options):
    return lambda folder: (build(folder, *args).folder, options, [None])


def trained(**options):
    return lambda folder: ("HuggingFaceTB/SmolLM2-135M-Instruct", options, [None])


MODELS = {
    "smollm2": trained(),
    "adapters": with_adapters,
    "experts_and_delta_rule": plain(hybrids.build, "qwen3_next", quantization="int8"),
    "sparse_latent": plain(latent.build, "deepseek_v32", kv_cache_dtype="fp8"),
    "latent": plain(latent.build, "deepseek_v3"),
    "mamba": plain(hybrids.build, "nemotron_h"),
}


class References(Platform):
    """A port that has no kernels yet."""

    name, device, ops, tuning = "acme", torch.device("cpu"), {}, Tuning(8, 64)

    def describe(self):
        return self.name

    def memory(self):
        return 2**32, 2**32


def start(model, platform=None, **options):
    return Engine(Config.from_options(model, **OPTIONS | options), platform)


def random_settings(rng, trial):
    """Every other trial has drafts, and the rest a cache that must preempt."""
    settings = {
        "max_num_seqs": rng.choice([5, 8]),
        "max_num_batched_tokens": rng.choice([17, 64, None]),
        "block_size": rng.choice([1, 16]),
        "kv_cache_tokens": 1024 if trial % 2 else LENGTH,
        "kv_offloading_size": rng.choice([0, 0.05]),
        "enforce_eager": rng.random() < 0.3,
    }
    if trial % 2 or rng.random() < 0.5:
        drafts = {"num_speculative_tokens": rng.choice([1, 3, 7]), "prompt_lookup_min": 1}
        settings["speculative_config"] = {"method": "ngram", "disable_by_batch_size": 4, **drafts}
    padded = {"plain_buckets": (1, 4, 8, 32), "mixed_buckets": (16, 64), "depth": 2}
    return settings | {"platform": tiny.cpu_platform(**rng.choice([{}, padded]))}


def random_requests(rng, adapters):
    """Two share a prefix. Any two of the others are admitted together, and outgrow LENGTH."""
    common = tiny.prompt(100, rng.randrange(100))
    for index in range(6):
        own = tiny.prompt(rng.randint(9, 20), rng.randrange(1000))
        sampling = Sampling(
            temperature=rng.choice([0, 0.9]),
            top_p=rng.choice([1, 0.8]),
            seed=rng.randrange(2**40),
            repetition_penalty=rng.choice([1, 1.1]),
            logit_bias=rng.choice([{}, dict.fromkeys(own[:3], 20.0)]),  # So that n-grams recur.
        )
        shared, count = (0, 60) if index % 3 else (rng.choice([70, 100]), 8)
        adapter = adapters[index % len(adapters)]
        yield tiny.request(common[:shared] + own, count, sampling=sampling, adapter=adapter)


@pytest.mark.parametrize("name", MODELS)
def test_no_traffic_and_no_setting_changes_a_bit(name, tmp_path):
    rng, (model, options, adapters) = random.Random(name), MODELS[name](tmp_path)
    requests = list(random_requests(rng, adapters))
    alone = start(model, enable_prefix_caching=False, **options)
    wanted = [tiny.run(alone, [request])[0] for request in requests]
    cached = accepted = preempted = 0

    for trial in range(TRIALS):
        print(settings := random_settings(rng, trial))
        engine = start(model, **options | settings)
        got = in_traffic(rng, engine, requests)
        assert bits(got) == bits(wanted)
        cached += sum(result.cached for result in got)
        accepted += engine.stats.accepted_tokens
        preempted += engine.stats.preemptions
    assert cached and accepted and preempted

    for request, reply in zip(requests[:2], wanted[:2], strict=True):
        text = request.prompt + reply.tokens
        scoring = tiny.request(text, 0, prompt_logprobs=2, adapter=request.adapter)
        (scored,) = tiny.run(engine, [scoring])
        assert scored.prompt_logprobs[-len(reply.tokens) :] == reply.logprobs


def test_without_invariant_kernels_the_same_traffic_changes_replies(tiny_llama):
    rng, engine = random.Random(0), start(tiny_llama.folder, References(), deterministic=None)
    requests = list(random_requests(rng, [None]))

    alone = [tiny.run(engine, [request])[0] for request in requests]

    assert bits(in_traffic(rng, engine, requests)) != bits(alone)


def test_tied_logprobs_do_not_depend_on_how_many_a_neighbour_asks_for(tiny_llama):
    engine = tiny_llama.engine(deterministic=True)
    sampling = Sampling(1.0, top_k=2, seed=1, processed_logprobs=True)
    few, many = (tiny.request([5, 6], 3, sampling=sampling, logprobs=count) for count in (5, 20))

    (alone,), (beside, longer) = tiny.run(engine, [few]), tiny.run(engine, [few, many])

    assert alone.logprobs == beside.logprobs
    assert alone.logprobs[0].top_logprobs[2:] == [-torch.inf] * 3
    assert alone.logprobs[0].top_ids == longer.logprobs[0].top_ids[:5]


def test_two_stages_of_two_ranks_that_share_a_group_of_mamba_heads(tmp_path):
    model = hybrids.build(tmp_path, "granite")
    requests = [tiny.request(tiny.prompt(length), 6) for length in (3, 19, 46)]
    options = {"deterministic": True, "enable_prefix_caching": False}

    with engine_on_threads(model, 2, 2, max_num_batched_tokens=17, **options) as engine:
        alone = [tiny.run(engine, [request])[0] for request in requests]
        assert bits(tiny.run(engine, requests)) == bits(alone)


@pytest.mark.parametrize("model_type", ["gemma4_unified", "qwen3_vl"])
def test_images(model_type, tmp_path):
    model, options = VisionOracle(tmp_path, model_type), {"dtype": "float32"}
    requests = [model.request(seeds) for seeds in ([1], [], [2, 1], [1, 3], [1])]
    alone = start(model.folder, enable_prefix_caching=False, **options)
    engine = start(model.folder, max_num_batched_tokens=7, **options)

    wanted = [tiny.run(alone, [request])[0] for request in requests]

    assert bits(in_traffic(random.Random(0), engine, requests)) == bits(wanted)


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_scores_and_embeddings(model_type, tmp_path):
    saved = pooling.Checkpoint(
        tmp_path, model_type, "AutoModelForSequenceClassification", num_labels=1
    )
    for options, results in (
        ({}, lambda llm, texts: pooling.scores(llm.score("where?", texts))),
        ({"convert": "embed"}, lambda llm, texts: pooling.vectors(llm.embed(texts))),
    ):
        with saved.llm(deterministic=True, max_num_batched_tokens=50, **options) as llm:
            alone = torch.cat([results(llm, [text]) for text in pooling.TEXTS])
            assert torch.equal(results(llm, pooling.TEXTS * 5), torch.cat([alone] * 5))


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"platform": References()}, "the acme platform has no batch-invariant kernels"),
        ({}, {"model_impl": "transformers"}, "the model runs on Transformers' code"),
        ({"head_dim": 520}, {}, "no CPU kernel takes this model's attend or rope_and_store"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_only_if_asked(
    changes, options, cause, tmp_path, caplog
):
    model = tiny.build(tmp_path, **changes)
    caplog.set_level(logging.INFO, "fleetwing")

    with pytest.raises(ConfigError, match=f"--deterministic cannot be kept: {cause}"):
        model.engine(deterministic=True, **options)
    model.check(model.engine(**options), [tiny.prompt(9)], 2)

    assert "Deterministic" not in caplog.text


@pytest.mark.parametrize("asked", [None, False, True])
def test_it_is_the_default_where_it_costs_nothing(tiny_llama, asked, caplog):
    caplog.set_level(logging.INFO, "fleetwing")

    tiny_llama.engine(deterministic=asked)

    assert ("Deterministic" in caplog.text) == (not available()[0].amx if asked is None else asked)
