import json
import os
import subprocess
import sys

import pytest
import torch

from fleetwing.kernels.cuda import attention_hopper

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
KERNELS = """_apply_masks _combine _few_tokens _gated _grouped _lookup _one_token _one_token_down
_one_token_up _pieces _race_chunks _rms_norm _rope_and_store _route _scatter _settle _sort
_take_rows _tiles"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for the GPU at hand")
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_shared_memory(tmp_path, capability):
    folders = [tmp_path / "plain", tmp_path / "windowed"]
    for folder, windowed in zip(folders, (False, True), strict=True):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG | {"use_sliding_window": windowed}))
    command = [sys.executable, "-m", "tests.kernels.cuda.compile_for", str(capability), *folders]

    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    expected = set(KERNELS.split())
    if capability == 90 and attention_hopper.AVAILABLE:
        expected.add("_tiles_on_hopper")
    assert set(done.stdout.split()) >= expected
