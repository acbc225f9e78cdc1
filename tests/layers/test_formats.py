"""The 8-bit and 4-bit formats, by themselves."""

import pytest
import torch

from fleetwing.core.cache import CacheSpec
from fleetwing.layers.linear import Linear
from fleetwing.layers.quant.at_load import BLOCK
from fleetwing.layers.weights import Weights
from fleetwing.ops.cache import slot_bytes
from fleetwing.ops.quantized import FORMATS, Quantized, dense, quantize

CPU = torch.device("cpu")


def test_four_bit_numbers_are_read_low_half_first():
    values = torch.tensor([[0x21, 0xF0]], dtype=torch.uint8)
    zeros = torch.tensor([[1, 8]], dtype=torch.uint8)

    rows = Quantized(values, torch.tensor([[0.5, 2.0]]), zeros, torch.float32)

    assert dense(rows).tolist() == [[0.0, 0.5, -16.0, 14.0]]


@pytest.mark.parametrize("group", [None, 32])
@pytest.mark.parametrize("format", FORMATS)
def test_each_number_is_within_half_a_step(format, group):
    torch.manual_seed(0)
    x = torch.randn(3, 5, 96) * torch.logspace(-6, 4, 5)[:, None]
    x[1] = x[1].abs()

    error = (dense(quantize(x, format, group)) - x).abs().unflatten(-1, (-1, group or 96))

    groups = x.unflatten(-1, (-1, group or 96))
    largest = groups.abs().amax(-1, keepdim=True)
    span = groups.amax(-1, keepdim=True) - groups.amin(-1, keepdim=True).clamp(max=0)
    bound = {"int8": largest / 254, "fp8": groups.abs() / 16 + largest / 2**18, "int4": span / 30}
    assert (error <= bound[format] * 1.001).all()


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_and_faults_stay_in_their_row(format):
    x = torch.zeros(3, 32)
    x[1, 3], x[2, 4] = torch.nan, torch.inf

    back = dense(quantize(x, format))

    assert back[0].eq(0).all()
    assert back[1:].isnan().all()


@pytest.mark.parametrize("format", FORMATS)
def test_stacked_parts_are_quantized_block_by_block(format):
    weights = Weights(torch.float32, CPU, format)
    sizes = {"a": BLOCK // 1024 + 3, "b": 5}
    layer = Linear(weights, 1024, sizes)
    parts = [torch.randn(size, 1024) for size in sizes.values()]

    for name, part in zip(sizes, parts, strict=True):
        weights.targets[f"{name}.weight"].put(part)

    whole = quantize(torch.cat(parts), format, 64 if format == "int4" else None)
    assert torch.equal(dense(layer.weight), dense(whole))
    assert weights.nbytes == whole.nbytes


@pytest.mark.parametrize(
    ("inputs", "precision", "format", "group"),
    [
        (4096, "any", "int4", 128),
        (576, "any", "int4", 32),
        (64, "any", "int4", 32),
        (50, "any", "int8", 50),
        (4096, "wide", "int8", 4096),
    ],
)
def test_four_bits_go_only_where_they_suit(inputs, precision, format, group):
    matrix = Weights(torch.float32, CPU, "int4").matrix(2, inputs, precision=precision)

    assert (matrix.format, matrix.group) == (format, group)


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_an_eight_bit_cache_holds_nearly_twice_the_tokens(format, head_dim):
    wide, narrow = (slot_bytes(CacheSpec(8, 2, head_dim, kind)) for kind in ("bfloat16", format))

    assert wide == 2 * 2 * head_dim * 2
    assert wide / narrow >= 1.85
