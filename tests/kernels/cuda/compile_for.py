"""Compile, without a GPU, every kernel that starting an engine would.

python -m tests.kernels.cuda.compile_for CAPABILITY FOLDER OPTIONS_AS_JSON ...
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from fleetwing.core.config import Config
from fleetwing.engine.engine import Engine
from fleetwing.kernels.cuda import Card, twins
from fleetwing.ops.quantized import quantize
from fleetwing.platforms import Platform
from fleetwing.platforms.cuda import CudaPlatform

SHARED_BYTES = {80: 101_376, 90: 232_448}  # Ampere gets the least that any of its cards has.


class CompilingPlatform(Platform):
    name, device = "compile", torch.device("cpu")
    tuning = replace(
        CudaPlatform.tuning, own_memory=False, plain_buckets=(1, 32), mixed_buckets=(1024,)
    )

    def __init__(self, capability):
        self.card = Card(self.device, 132, SHARED_BYTES[capability], capability == 90)
        self.card._compiling = self.kernels = []
        self.ops = twins(self.card)
        driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: GPUTarget("cuda", capability, 32),
                get_current_device=lambda: 0,
                get_current_stream=lambda device: 0,
            )
        )

    def describe(self):
        return "no device"

    def memory(self):
        return 2**34, 2**34


def skip_products():
    """Nothing reads the results of torch's narrow products, which a CPU lacks or is slow at."""
    linear, add = torch.nn.functional.linear, torch.Tensor.addmm_

    def blank(x, width, dtype):
        return x.new_empty(*x.shape[:-1], width, dtype=dtype)

    torch._scaled_mm = lambda a, b, *_, out_dtype, **__: blank(a, b.shape[1], out_dtype)
    torch.nn.functional.linear = lambda x, weight, bias=None: (
        linear(x, weight, bias) if x.dtype == torch.float32 else blank(x, len(weight), x.dtype)
    )
    torch.Tensor.addmm_ = lambda x, *rest: add(x, *rest) if x.dtype == torch.float32 else x


if __name__ == "__main__":
    skip_products()
    platform = CompilingPlatform(int(sys.argv[1]))
    common = {"load_format": "dummy", "dtype": "bfloat16", "enforce_eager": True}
    for options in map(json.loads, sys.argv[3:]):
        Engine(Config.from_options(sys.argv[2], max_model_len=64, **common | options), platform)
    # Products that those engines are too small or too regular to reach.
    for tokens, inputs in (200, 1024), (8, 72), (8, 128):
        x = torch.ones(tokens, inputs, dtype=torch.bfloat16)
        platform.ops["linear"](x, quantize(x.new_ones(256, inputs), "fp8"), gate="silu")
    for kernel in set(platform.kernels):
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= platform.card.shared_bytes, kernel.name
        print(kernel.name)
