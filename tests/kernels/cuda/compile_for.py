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
from fleetwing.kernels.cuda import bind_kernels
from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.ops.quantized import quantize
from fleetwing.ops.random_quantized import random_quantized
from fleetwing.platforms import Platform
from fleetwing.platforms.cuda import CudaPlatform

SHARED_BYTES = {80: 101_376, 90: 232_448}  # For Ampere, the least of any of its GPUs.


class CompilingPlatform(Platform):
    name, device = "compile", torch.device("cpu")
    formats = CudaPlatform.formats
    tuning = replace(
        CudaPlatform.tuning, own_memory=False, plain_buckets=(1, 32), mixed_buckets=(1024,)
    )

    def __init__(self, capability):
        self.gpu = DeviceInfo(self.device, 132, SHARED_BYTES[capability], capability == 90)
        self.gpu._compiling = self.kernels = []
        self.ops = bind_kernels(self.gpu)
        driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: GPUTarget("cuda", capability, 32),
                get_current_device=lambda: 0,
                get_current_stream=lambda device: 0,
            )
        )

    batch_variance = CudaPlatform.batch_variance
    use_invariant_kernels = CudaPlatform.use_invariant_kernels

    def describe(self):
        return "no device"

    def memory(self):
        return 2**34, 2**34


def skip_matmuls():
    """Skip torch's 8- and 16-bit matmuls: a CPU is slow at them, and nothing reads the results."""
    linear, add = torch.nn.functional.linear, torch.Tensor.addmm_

    def blank(x, width, dtype):
        return x.new_empty(*x.shape[:-1], width, dtype=dtype)

    torch._scaled_mm = lambda a, b, *_, out_dtype, **__: blank(a, b.shape[1], out_dtype)
    torch.nn.functional.linear = lambda x, weight, bias=None: (
        linear(x, weight, bias) if x.dtype == torch.float32 else blank(x, len(weight), x.dtype)
    )
    torch.Tensor.addmm_ = lambda x, *rest: add(x, *rest) if x.dtype == torch.float32 else x


if __name__ == "__main__":
    skip_matmuls()
    platform = CompilingPlatform(int(sys.argv[1]))
    common = {"load_format": "dummy", "dtype": "bfloat16", "enforce_eager": True}
    for options in map(json.loads, sys.argv[3:]):
        Engine(Config.from_options(sys.argv[2], max_model_len=64, **common | options), platform)
    # GEMM shapes that those engines are too small or too regular to reach.
    for tokens, inputs in (200, 1024), (8, 72), (8, 128):
        x = torch.ones(tokens, inputs, dtype=torch.bfloat16)
        platform.ops["linear"](x, quantize(x.new_ones(256, inputs), "fp8"), gate="silu")
    x = torch.ones(300, 256, dtype=torch.bfloat16)
    for kind, counts in ("block_fp8", (1, 20, 300)), ("nvfp4", (1, 8, 300)), ("Q5_K", (1, 8)):
        for tokens in counts:
            platform.ops["linear"](x[:tokens], random_quantized((256, 256), kind, x.dtype))
    stacks = [random_quantized((2, rows, 256), "block_fp8", x.dtype) for rows in (512, 256)]
    for tokens in 1, 20:
        ids = torch.zeros(tokens, 1, dtype=torch.int32)
        platform.ops["experts"](x[:tokens], ids, ids.float(), *stacks, "silu")
    for kernel in set(platform.kernels):
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= platform.gpu.shared_bytes, kernel.name
        print(kernel.name)
