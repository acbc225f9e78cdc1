"""With `gpu.invariant`, a linear gives a token the same bits in a step of any size."""

from dataclasses import replace

import pytest
import torch

from fleetwing.kernels.cuda import bind_kernels
from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.kernels.cuda.gemm import linear
from fleetwing.kernels.cuda.gemm.invariant_tiles import invariant_tile
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import quantize
from fleetwing.ops.random_quantized import random_quantized
from tests.kernels.cuda.reference import assert_close, both, widen

MOST = 2200
COUNTS = 1, 50, 128, 200, 1100  # Each kind of tile, whole and part-filled.
CASES = [  # The format, rows, inputs, and what is fused.
    (None, 4096, 4096, "residual"),
    (None, 18432, 1024, "bias+norm+gate"),
    (None, 20011, 512, "norm+out"),
    (None, 202, 1000, "bias+residual"),
    (None, 74, 2051, "norm+gate"),
    (("fp8", None), 2048, 4096, "bias+norm+residual"),
    ("block_fp8", 2048, 4096, "bias+norm+gate"),
    (("int8", None), 1024, 4096, "bias+residual"),
    (("int4", 128), 1024, 4096, "bias+norm+gate"),
    (("int4", 256), 512, 2048, "residual"),
    ("nvfp4", 512, 4096, "bias+norm+gate"),
    ("Q5_K", 512, 4096, "residual"),
]


def matrix(random, format, rows, inputs):
    weight = random(rows, inputs, std=inputs**-0.5)
    if isinstance(format, str):
        return random_quantized(weight.shape, format, weight.dtype, weight.device, inputs**-0.5)
    return quantize(weight, *format) if format else weight


def differing_counts(run):
    """The token counts at which `run(tokens)` differs from the same tokens of the largest step."""
    whole = run(slice(0, MOST))

    def differs(count):  # Rounding to 16 bits hides most differences, so compare many tokens.
        parts = [slice(first, first + count) for first in range(8, 300, count)]
        return not all(torch.equal(run(own), whole[own]) for own in parts)

    return list(filter(differs, COUNTS))


@pytest.fixture
def invariant(gpu):
    if not gpu.hopper:
        pytest.skip("needs a Hopper GPU")
    return replace(gpu, invariant=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.parametrize(("format", "rows", "inputs", "fused"), CASES, ids=str)
def test_a_token_gets_the_same_bits_in_any_step(invariant, random, format, rows, inputs, fused):
    x, weight = random(MOST, inputs), matrix(random, format, rows, inputs)
    bias, norm = random(rows), Norm(random(inputs), 1e-2, 1.0)
    residual = random(MOST, rows) if "residual" in fused else x

    def run(tokens, ops, convert=lambda tree: tree):
        options = {"bias": bias, "norm": norm, "gate": "gelu_tanh"}
        options["residual"] = residual[tokens].clone()
        options["out"] = x.new_empty(len(x[tokens]), rows, dtype=torch.float32)
        options = {name: options[name] for name in fused.split("+")}
        return ops["linear"](*convert((x[tokens].clone(), weight)), **convert(options))

    kernels = bind_kernels(invariant)
    assert differing_counts(lambda tokens: run(tokens, kernels)) == []
    got, want = run(slice(0, MOST), kernels), run(slice(0, MOST), REFERENCES, widen)
    in_fp8 = invariant_tile(invariant, 1, weight, 2, "gate" in fused).fp8
    assert (got - want).norm() / want.norm() < (0.06 if in_fp8 else 0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16])
def test_without_the_mode_the_bits_differ(invariant, random):
    x, weight = random(MOST, 4096), random(4096, 4096)
    usual = bind_kernels(replace(invariant, invariant=False))

    assert differing_counts(lambda tokens: usual["linear"](x[tokens], weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.parametrize(("first", "width"), [(0, 1027), (3, 1040), (16, 1056)])
@pytest.mark.parametrize("norm", [None, Norm(None, 1e-2)])
def test_columns_of_a_wider_tensor_get_the_same_bits(invariant, random, first, width, norm):
    x, weight = random(MOST, width)[:, first : first + 1024], random(256, 1024)
    kernels = bind_kernels(invariant)

    assert differing_counts(lambda tokens: kernels["linear"](x[tokens], weight, norm=norm)) == []


@pytest.mark.parametrize(("dtype", "gate"), [(torch.float32, None), (torch.bfloat16, "silu")])
def test_adapters_give_a_token_the_same_bits_in_any_step(invariant, random, gate):
    x, y, kernels = random(MOST, 2048), random(MOST, 512), bind_kernels(invariant)
    a, b = random(5, 32, 2048, std=0.02), random(5, 512, 16, std=0.2)
    slots = (random(MOST).abs() * 1000).int() % 6

    def run(tokens):
        own = y[tokens].clone(), x[tokens], slots[tokens].clone()
        return kernels["add_lora"](*own, a, b, (256, 256), gate)

    assert differing_counts(run) == []


@pytest.mark.parametrize(("format", "tokens"), [(None, 1), (("int4", 32), 40)], ids=str)
def test_invariant_linears_equal_the_reference(gpu, random, monkeypatch, format, tokens):
    monkeypatch.setattr(linear, "SLICE_TOKENS", 16)
    x, weight = random(tokens, 2112)[:, 64:], matrix(random, format, 74, 2048)
    options = {"norm": Norm(random(2048), 1e-2), "gate": "silu", "residual": random(tokens, 37)}

    assert_close(*both(replace(gpu, invariant=True), "linear", x, weight, **options))


@pytest.mark.parametrize("format", list(dict.fromkeys(case[0] for case in CASES)), ids=str)
def test_the_token_count_never_chooses_the_arithmetic(format):
    h100 = DeviceInfo(torch.device("cpu"), 132, 232_448, hopper=True, invariant=True)
    for rows, inputs in (128, 14336), (256, 768), (64, 2304):
        weight = matrix(lambda *shape, std: torch.ones(shape).bfloat16(), format, rows, inputs)
        tiles = [invariant_tile(h100, 2**n, weight, 2, False) for n in range(14)]

        assert len({(tile.splits, tile.fp8, tile.kernel == "triton") for tile in tiles}) == 1
        assert all(t.tokens > 1 and inputs % (t.splits * t.block) == 0 for t in tiles)
