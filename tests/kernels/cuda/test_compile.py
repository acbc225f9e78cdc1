import json
import os
import subprocess
import sys

import pytest
import torch

from fleetwing.kernels.cuda.device_info import DeviceInfo
from tests.models.vision_models import VisionOracle

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 5000,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "mlp_only_layers": [0],
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
OPTIONS = [
    {},
    {"enable_lora": True, "hf_overrides": {"mlp_only_layers": [0, 1]}},
    {"quantization": "fp8", "kv_cache_dtype": "fp8", "hf_overrides": {"use_sliding_window": True}},
    {"quantization": "int4", "kv_cache_dtype": "int8", "hf_overrides": {"head_dim": 32}},
]
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
KERNELS = """_apply_masks combine_pairs _dequantize_rows _small_batch_gemm _gated grouped_gemm
_lookup _gemv moe_gemv_down moe_gemv_up _gumbel_argmax_chunks _rms_norm _rope_and_store _route
_scatter _pick_token sort_pairs _take_rows decode_attention prefill_attention _lora_shrink
_lora_expand merge_members"""
HOPPER_KERNELS = """decode_attention prefill_attention attend_earlier_keys store_and_merge gemv
small_batch_gemm large_batch_gemm block_fp8_gemm grouped_experts"""


def without_gpu(script, capability, folder, options):
    command = [sys.executable, "-m", f"tests.kernels.cuda.{script}", str(capability), folder]
    command += [option if isinstance(option, str) else json.dumps(option) for option in options]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for the GPU at hand")
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_shared_memory(tmp_path, capability):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    compiled = without_gpu("compile_for", capability, tmp_path, OPTIONS)

    expected = set(KERNELS.split())
    if DeviceInfo(torch.device("cpu"), 1, 1, hopper=capability == 90).gluon:
        expected |= {f"{kind}_hopper" for kind in HOPPER_KERNELS.split()} | {"widen_spans"}
    assert set(compiled.split()) >= expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for the driver")
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_5", "gemma3"])
def test_no_request_needs_a_kernel_that_start_up_left_out(tmp_path, model_type):
    few = {"max_num_seqs": 3, "max_num_batched_tokens": 100, "max_model_len": 1024}
    options = [few, few | {"enable_lora": True, "kv_cache_dtype": "fp8"}]
    if model_type != "gemma3" and DeviceInfo(torch.device("cpu"), 1, 1, hopper=True).gluon:
        options.append(few | {"deterministic": True})
    if model_type == "qwen3_moe":
        (tmp_path / "config.json").write_text(json.dumps(CONFIG))
        options.append({"max_model_len": 16384})
        drafting = {"model": str(tmp_path), "num_speculative_tokens": 3, "disable_by_batch_size": 3}
        options.append(few | {"speculative_config": drafting})
        for scheme in BLOCK_FP8, NVFP4:
            options.append(
                few
                | {"max_num_batched_tokens": 300, "hf_overrides": {"quantization_config": scheme}}
            )
    else:
        VisionOracle(tmp_path, model_type)

    assert without_gpu("late_kernels", 90, tmp_path, options) == ""
