"""With --deterministic, no traffic and no setting changes a bit of a reply, at real widths."""

import os
import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from fleetwing import LLM
from fleetwing.core.config import Config
from fleetwing.core.errors import ConfigError
from fleetwing.core.request import Sampling
from fleetwing.engine.engine import Engine
from fleetwing.hub.peft import read_folder
from fleetwing.platforms.cuda import CudaPlatform
from scripts import published_shapes, random_adapters
from tests import tiny
from tests.gpu import (
    test_hybrid_widths,
    test_latent_widths,
    test_pooling,
    test_routed_widths,
    test_state_space_widths,
    test_widths,
)
from tests.gpu.accuracy import MODEL, Judge
from tests.models.vision_models import VisionOracle
from tests.pooling.models import Checkpoint, vectors
from tests.traffic import bits, in_traffic

TRIALS = int(os.environ.get("FLEETWING_TEST_TRIALS", "2"))
LENGTH, VOCAB = 3072, 4099  # With an odd vocabulary, rows of logits differ in alignment.
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


def benchmark(model_type, **changes):
    sizes = test_widths.SHAPES[model_type] | {"num_hidden_layers": 2}
    return sizes | {"model_type": model_type} | changes


def hybrid(shape):
    cut = test_hybrid_widths.CUTS[shape]
    return published_shapes.SHAPES[shape] | cut | {"num_hidden_layers": len(cut["layer_types"])}


def cut(model_type, table, common):
    return common | table[model_type] | {"model_type": model_type}


# A config, to be filled with seeded random weights, and the engine's options.
MODELS = {
    "llama": (benchmark("llama"), {}),
    "adapters": (benchmark("qwen3"), {"enable_lora": True}),
    "fp8": (benchmark("llama"), {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "int4": (benchmark("qwen3"), {"quantization": "int4", "kv_cache_dtype": "int8"}),
    "experts": (benchmark("qwen3_moe"), {}),
    "block_fp8_experts": (benchmark("qwen3_moe", quantization_config=BLOCK_FP8), {}),
    "nvfp4_experts": (benchmark("qwen3_moe", quantization_config=NVFP4), {}),
    "gpt_oss": (hybrid("gpt-oss-20b"), {}),
    "gemma4": (hybrid("gemma-4-26b-a4b"), {}),
    "delta_rule": (hybrid("qwen3.5-35b-a3b"), {"quantization": "int8"}),
    "mamba": (cut("nemotron_h", test_state_space_widths.SHAPES, {}), {}),
    "convolution": (cut("lfm2_moe", test_state_space_widths.SHAPES, {}), {}),
    "chunked": (cut("llama4_text", test_routed_widths.CUTS, test_routed_widths.COMMON), {}),
    "latent": (cut("glm4_moe_lite", test_latent_widths.MODELS, test_latent_widths.CUT), {}),
    "sparse": (cut("deepseek_v32", test_latent_widths.MODELS, test_latent_widths.CUT), {}),
    "trained": (None, {}),
    "float32": (None, {"dtype": "float32"}),
}


def prepare(name, folder):
    """The model, its options, and the adapters that requests take in turn."""
    sizes, options = MODELS[name]
    if sizes is None:
        return MODEL, options, [None]
    tokens = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    AutoConfig.for_model(**sizes | tokens).save_pretrained(folder)
    adapters = [None]
    for rank in (8, 16) if options.get("enable_lora") else ():
        random_adapters.write_adapter(sizes, folder / str(rank), rank, seed=rank)
        adapters.append(read_folder(str(folder / str(rank))).adapter)
    return folder, options | {"load_format": "dummy"}, adapters


def start(model, hopper=True, **options):
    """With few buckets, since each has kernels of its own to compile."""
    platform = CudaPlatform(hopper=hopper)
    platform.tuning = replace(platform.tuning, plain_buckets=(1, 32), mixed_buckets=(128, 1024))
    usual = {"dtype": "bfloat16", "skip_tokenizer_init": True, "deterministic": True}
    usual |= {"max_model_len": LENGTH, "kv_cache_tokens": 4 * LENGTH, "max_num_seqs": 32}
    usual |= {"max_num_batched_tokens": 1024}
    return Engine(Config.from_options(model, **usual | options), platform)


def random_settings(rng, trial):
    """Every other trial has drafts, and the rest a cache that must preempt."""
    settings = {"max_num_batched_tokens": rng.choice([100, 777])}
    settings["kv_offloading_size"] = rng.choice([0, 0.25])
    if trial % 2:
        drafts = {"num_speculative_tokens": rng.choice([1, 3, 7]), "prompt_lookup_min": 1}
        settings["speculative_config"] = {"method": "ngram", "disable_by_batch_size": 32, **drafts}
    else:
        settings["kv_cache_tokens"] = LENGTH
    return settings


def random_requests(rng, adapters):
    """One passes every window and the indexer's top-k, six share a prefix, and the rest grow."""
    common = tiny.prompt(2600, rng.randrange(100), VOCAB)
    for index, (shared, count) in enumerate([(2600, 24), *[(1200, 12)] * 6, *[(0, 220)] * 24]):
        own = tiny.prompt(rng.randint(1, 120), rng.randrange(1000), VOCAB)
        sampling = Sampling(
            temperature=rng.choice([0, 0.9]),
            top_p=rng.choice([1, 0.8]),
            seed=rng.randrange(2**40),
            repetition_penalty=rng.choice([1, 1.1]),
            logit_bias=rng.choice([{}, dict.fromkeys(own[:3], 20.0)]),  # So that n-grams recur.
        )
        fields = {"sampling": sampling, "adapter": adapters[index % len(adapters)]}
        yield tiny.request(common[:shared] + own, count, logprobs=rng.choice([1, 5]), **fields)


def alone(engine, requests):
    return [tiny.run(engine, [request])[0] for request in requests]


@pytest.mark.parametrize("name", MODELS)
def test_no_traffic_and_no_setting_changes_a_bit(name, tmp_path):
    rng, (model, options, adapters) = random.Random(name), prepare(name, tmp_path)
    requests = list(random_requests(rng, adapters))
    wanted = alone(start(model, enable_prefix_caching=False, **options), requests[:12])
    cached = accepted = preempted = 0

    for trial in range(TRIALS):
        print(settings := random_settings(rng, trial))
        engine = start(model, **options | settings)
        got = in_traffic(rng, engine, requests)
        wanted += got[len(wanted) :]
        assert [i for i, pair in enumerate(bits(got)) if pair != bits(wanted)[i]] == []
        cached += sum(result.cached for result in got)
        accepted += engine.stats.accepted_tokens
        preempted += engine.stats.preemptions
    assert min(cached, accepted, preempted) > 0, (cached, accepted, preempted)

    for request, reply in zip(requests[::9], wanted[::9], strict=True):  # These steps are eager.
        text, count = request.prompt + reply.tokens, request.logprobs
        scoring = tiny.request(text, 0, prompt_logprobs=count, adapter=request.adapter)
        (scored,) = tiny.run(engine, [scoring])
        assert scored.prompt_logprobs[-len(reply.tokens) :] == reply.logprobs


def test_with_the_mode_off_the_same_traffic_changes_replies(tmp_path):
    rng, (model, options, adapters) = random.Random("llama"), prepare("llama", tmp_path)
    requests = list(random_requests(rng, adapters))
    engine = start(model, deterministic=None, **options)

    assert bits(alone(engine, requests[:12])) != bits(in_traffic(rng, engine, requests)[:12])


def test_the_mode_is_as_accurate_as_any_other():
    judge = Judge(MODEL)

    judge.check(start(MODEL), [tiny.prompt(n, n, VOCAB) for n in (3, 50, 700, 2500)], 30)


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "qwen3"])
def test_embeddings(tmp_path, model_type):
    sizes = test_pooling.SHAPES[model_type] | {"num_hidden_layers": 2}
    Checkpoint(tmp_path, model_type, max_position_embeddings=514, **sizes)
    options = {"dtype": "bfloat16", "kv_cache_tokens": 8192} if model_type == "qwen3" else {}
    options |= {"max_num_seqs": 8, "max_num_batched_tokens": 1024, "skip_tokenizer_init": True}
    texts = [tiny.prompt(length, length) for length in (512, 1, 65, 300, 9, 130, 411, 20, 64)]

    with LLM(tmp_path, runner="pooling", device="cuda", deterministic=True, **options) as llm:
        each = torch.cat([vectors(llm.embed([text])) for text in texts])
        assert torch.equal(vectors(llm.embed(texts * 3)), torch.cat([each] * 3))


@pytest.mark.parametrize("model_type", ["gemma4_unified", "qwen3_vl"])
def test_images(model_type, tmp_path):
    model, options = VisionOracle(tmp_path, model_type), {"max_model_len": 128, "max_num_seqs": 4}
    requests = [model.request(seeds) for seeds in ([1], [], [2, 1], [1, 3], [1])]
    first = start(model.folder, enable_prefix_caching=False, max_num_batched_tokens=128, **options)
    engine = start(model.folder, max_num_batched_tokens=7, **options)

    assert bits(in_traffic(random.Random(0), engine, requests)) == bits(alone(first, requests))


def test_a_gpu_without_hopper_s_features_is_refused():
    with pytest.raises(ConfigError, match="batch-invariant kernels need Hopper"):
        start(MODEL, hopper=False)
