"""The Gluon GEMMs, which have no interpreter.

The GPU claims to have 6 SMs, so that small matrices reach every kind of tile.
"""

from dataclasses import replace

import pytest
import torch

from fleetwing.kernels.cuda import bind_kernels
from fleetwing.kernels.cuda.gemm.tile_sizes import choose_tile
from fleetwing.kernels.cuda.norm import to_fp8
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import Quantized, dense, quantize
from tests.kernels.cuda.reference import assert_close, both, widen


@pytest.fixture(params=["bfloat16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def small(gpu):
    if not gpu.gluon:
        pytest.skip("needs a Hopper GPU")
    return replace(gpu, multiprocessors=6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"], indirect=True)
@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_every_code_is_dequantized_exactly(small, dtype, format):
    weight = Quantized.empty((256, 128), format, dtype, small.device, 32)
    codes = weight.values.view(torch.uint8)
    codes.copy_((torch.arange(256)[:, None] + 37 * torch.arange(codes.shape[1])) % 256)
    if format == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN.
    weight.scales.copy_(2.0 ** torch.arange(4))
    if format == "int4":
        weight.zeros.copy_(torch.arange(1024).view(256, 4) % 17)
    x = torch.eye(128, dtype=dtype, device=small.device)[::9].contiguous()

    assert choose_tile(small, len(x), weight, 2, False).kernel == "small_batch"
    assert torch.equal(bind_kernels(small)["linear"](x, weight), dense(weight).T[::9])


@pytest.mark.parametrize("format", [("int8", None), ("fp8", 64), ("int4", 32)], ids=str)
@pytest.mark.parametrize("tokens", [3, 50, 201])
@pytest.mark.parametrize(("rows", "inputs"), [(74, 2048), (902, 576)])
def test_dequantized_weights(small, random, format, tokens, rows, inputs):
    weight = quantize(random(rows, inputs, std=inputs**-0.5) * random(rows, 1), *format)
    options = {"gate": "silu", "residual": random(tokens, rows // 2)}

    assert choose_tile(small, tokens, weight, 2, True).kernel == "small_batch"
    assert_close(*both(small, "linear", random(tokens, inputs), weight, random(rows), **options))


@pytest.mark.parametrize(
    ("format", "tokens", "rows", "inputs", "fused", "width"),
    [
        ("fp8", 129, 80, 48, "residual", 64),
        ("fp8", 200, 176, 1040, "bias+norm+gate", 64),
        ("fp8", 255, 400, 1040, "bias+residual", 128),
        ("fp8", 2300, 1200, 1040, "residual", 256),
        ("fp8", 2300, 1200, 272, "norm+gate", 256),
        (None, 129, 170, 200, "norm+gate", 64),
        (None, 200, 400, 1000, "bias+norm+gate", 128),
        (None, 1100, 1202, 1000, "bias+norm+gate", 256),
        (None, 4500, 1200, 72, "gate+residual", 256),
    ],
)
def test_many_tokens(small, random, format, tokens, rows, inputs, fused, width):
    x, weight = random(tokens, inputs), random(rows, inputs, std=inputs**-0.5) * random(rows, 1)
    x[-2] = torch.nan  # Which must harm no other token.
    options = {
        "bias": random(rows),
        "norm": Norm(random(inputs), 1e-2, 1.0),
        "gate": "gelu_tanh",
        "residual": random(tokens, rows // 2 if "gate" in fused else rows),
    }
    options = {name: options[name] for name in fused.split("+")}
    weight = quantize(weight, format) if format else weight
    tile = choose_tile(small, tokens, weight, 2, "gate" in fused)

    got = bind_kernels(small)["linear"](x, weight, **options)

    if format:  # Among so many tokens, two ways to round would break some ties differently.
        codes, scales = to_fp8(small, x, options.pop("norm", None))
        x = codes.float() * scales
    want = REFERENCES["linear"](*widen((x, weight)), **widen(options))
    assert (tile.kernel, tile.rows) == ("large_batch", width)
    assert got[-2].isnan().all()
    others = torch.arange(tokens) != tokens - 2
    assert_close(got[others], want[others])
