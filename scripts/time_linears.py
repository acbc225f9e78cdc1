"""Microseconds for the four linears of a Llama-3.1-8B layer on a GPU, in each format.

python scripts/time_linears.py

A graph runs several layers, so that no weight is still in the L2 cache when its turn comes again.
"""

import time
from functools import partial

import torch
from torch import Tensor

from fleetwing.layers.quant.at_load import choose_format
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import Rows, quantize
from fleetwing.platforms.cuda import CudaPlatform

HIDDEN, QKV, WIDTH = 4096, 6144, 14336
SHAPES = (QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
TOKENS, LAYERS, REPLAYS = (1, 8, 64, 128, 256), 4, 30


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def weight(method: str | None, rows: int, inputs: int) -> Rows:
    plain, format = random(rows, inputs) * 0.02, choose_format(method, "any", inputs)
    return quantize(plain, *format) if format else plain


def main() -> None:
    platform, norm = CudaPlatform(), Norm(random(HIDDEN), 1e-5)
    linear = platform.ops["linear"]

    def run(layers: list[list[Rows]], inputs: list[Tensor]) -> None:
        for x in inputs:
            for qkv, out, gate_up, down in layers:
                linear(x, qkv, norm=norm)
                y = linear(x, out)
                linear(linear(y, gate_up, norm=norm, gate="silu"), down, residual=y)

    inputs = [random(tokens, HIDDEN) for tokens in TOKENS]
    print("tokens", *TOKENS, sep="\t")
    for method in None, "fp8", "int8", "int4":
        layers = [[weight(method, *shape) for shape in SHAPES] for _ in range(LAYERS)]
        platform.warm_up(partial(run, layers, inputs))
        graphs, times = [platform.capture(partial(run, layers, [x])) for x in inputs], []
        for replay in graphs:
            replay()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(REPLAYS):
                replay()
            torch.cuda.synchronize()
            times.append(round((time.perf_counter() - start) * 1e6 / (REPLAYS * LAYERS)))
        print(method or "bf16", *times, sep="\t")
        del graphs, replay
        platform.trim()


if __name__ == "__main__":
    main()
