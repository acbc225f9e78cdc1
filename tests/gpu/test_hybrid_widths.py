"""A layer of each kind from the published hybrid models, at their real widths.

Vocabularies and counts of experts are cut, so that three copies of a model load in seconds.
"""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scripts.published_shapes import SHAPES
from tests.gpu.accuracy import Judge
from tests.hybrids import FULL, SLIDING
from tests.tiny import prompt

VOCAB = 16384
RECURRENT = {"layer_types": ["linear_attention", FULL]}
WINDOWED = {"layer_types": [SLIDING, FULL]}
CUTS = {
    "qwen3.5-9b": RECURRENT,
    "qwen3.5-35b-a3b": RECURRENT | {"num_experts": 32},
    "qwen3-next-80b-a3b": RECURRENT | {"num_experts": 32},
    "gpt-oss-20b": WINDOWED | {"num_local_experts": 8},
    "gemma-4-31b": WINDOWED,
    "gemma-4-e4b": {
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB,
    },
    "gemma-4-26b-a4b": WINDOWED | {"num_experts": 32},
}


@pytest.fixture(scope="module", params=CUTS)
def judge(request, tmp_path_factory):
    folder, cut = tmp_path_factory.mktemp("hybrid"), CUTS[request.param]
    sizes = SHAPES[request.param] | cut
    sizes |= {"vocab_size": VOCAB, "num_hidden_layers": len(cut["layer_types"])}
    sizes.pop("quantization_config", None)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes), dtype="bfloat16")
    for name, tensor in model.state_dict().items():
        if name.endswith("sinks"):
            tensor.normal_(2, 2)
        elif "gemma" in request.param and name.endswith("q_norm.weight"):
            tensor.normal_(0.125, 0.02)  # Nothing else scales its scores down.
        elif tensor.ndim == 1 and not name.endswith("bias"):
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    model.save_pretrained(folder)
    return Judge(folder)


@pytest.fixture(scope="module")
def engine(judge):
    return judge.engine(max_num_seqs=32, max_num_batched_tokens=1024, kv_cache_tokens=16384)


@pytest.mark.parametrize(("requests", "count"), [(1, 100), (24, 16)])
def test_batches(judge, engine, requests, count):
    prompts = [prompt(9 + 37 * i % 190, requests + i, VOCAB) for i in range(requests)]

    judge.check(engine, prompts, count)

    assert engine.info.model_impl == "native"


def test_prompts_that_outgrow_steps_and_windows(judge, engine):
    judge.check(engine, [prompt(length, length, VOCAB) for length in (1300, 2501)], 40)


def test_preemption_without_hopper_features(judge):
    limits = {"max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    engine = judge.engine(hopper=False, kv_cache_tokens=768, **limits)

    judge.check(engine, [prompt(70 + i, i, VOCAB) for i in range(8)], 120)

    assert engine.stats.preemptions > 0
