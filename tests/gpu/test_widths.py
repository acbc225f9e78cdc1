"""Two layers of each benchmark model, at its real widths."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.gpu.accuracy import Judge
from tests.tiny import prompt

QWEN = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SHAPES = {
    "llama": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_parameters": LLAMA3_ROPE,
    },
    "qwen3": QWEN
    | {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": QWEN
    | {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
}


@pytest.fixture(scope="module", params=SHAPES)
def judge(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = AutoConfig.for_model(request.param, num_hidden_layers=2, **SHAPES[request.param])
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for tensor in model.parameters():
        if tensor.ndim == 1:
            tensor.data.normal_(1, 0.2)
    model.save_pretrained(folder)
    return Judge(folder)


@pytest.fixture(scope="module")
def engine(judge):
    return judge.engine()


@pytest.mark.parametrize(("requests", "count"), [(1, 100), (5, 40), (32, 24), (256, 12)])
def test_batches(judge, engine, requests, count):
    judge.check(
        engine, [prompt(9 + 37 * i % 190, requests + i, 30000) for i in range(requests)], count
    )


def test_long_prompts(judge, engine):
    judge.check(engine, [prompt(length, length, 30000) for length in (4500, 7001)], 40)


def test_prompts_that_are_padded_to_the_largest_captured_steps(judge, engine):
    for length in (3100, 7700):
        judge.check(engine, [prompt(length, length, 30000)], 8)


def test_shared_prefixes(judge, engine):
    prompts = [prompt(1500, i % 2, 30000) + prompt(3 + i, i, 30000) for i in range(40)]

    results = judge.check(engine, prompts, 24)

    assert sum(result.cached >= 1500 for result in results) == 38


def test_preemption_without_hopper_features(judge):
    engine = judge.engine(hopper=False, max_model_len=2048, kv_cache_tokens=3000, max_num_seqs=32)

    judge.check(engine, [prompt(600, 0, 30000) + prompt(40, i, 30000) for i in range(24)], 150)

    assert engine.stats.preemptions > 0
