"""Adapters on requests that have images, against PEFT."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from fleetwing.core.peft import read_folder
from tests import tiny
from tests.models.seeing import Seeing

TEXT_LINEARS = r".*language_model.*\.(q|k|v|o|gate|up|down)_proj"


@torch.no_grad()
def tune(base, folder, targets):
    tuned = copy.copy(base)
    config = LoraConfig(r=4, lora_alpha=6, target_modules=targets)
    tuned.model = get_peft_model(copy.deepcopy(base.model), config)
    for tensor in tuned.model.parameters():
        if tensor.requires_grad:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    tuned.model.save_pretrained(folder)
    return tuned, read_folder(str(folder)).adapter


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "qwen3_vl", "qwen3_5", "gemma4"])
def test_an_adapter_reads_the_images_too(tmp_path, model_type):
    base = Seeing(tmp_path / "base", model_type)
    tuned, adapter = tune(base, tmp_path / "lora", TEXT_LINEARS)
    engine = base.engine(enable_lora=True, max_num_batched_tokens=16, max_model_len=128)

    tuned.check(engine, [base.request(p, adapter=adapter) for p in ([], [1], [2, 11])])
    base.check(engine, [base.request([1])])


def test_an_adapter_for_the_projector_is_refused(tmp_path):
    base = Seeing(tmp_path / "base", "llava")
    _, adapter = tune(base, tmp_path / "lora", ["linear_1"])
    engine = base.engine(enable_lora=True, max_model_len=128)

    (result,) = tiny.run(engine, [base.request([1], adapter=adapter)])

    assert result.finish.bad_request and "multi_modal_projector.linear_1" in result.finish.message
