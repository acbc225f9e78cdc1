"""Routing with many experts, gpt-oss's experts, and the lists that the grouped GEMMs read."""

import pytest
import torch

from fleetwing.kernels.cuda.moe import dispatch
from fleetwing.kernels.cuda.tile import Tile
from fleetwing.ops.experts import route
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import quantize
from tests.kernels.cuda.reference import assert_close, both

PACKED = ("mxfp4", "mxfp4")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow to interpret")
one_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16 if torch.cuda.is_available() else torch.float32], ids=str
)


@pytest.mark.parametrize(
    ("count", "top_k", "renormalize", "scaled", "shared"),
    [(512, 10, True, False, True), (128, 8, True, True, False), (5, 5, False, True, True)],
)
def test_route_and_weigh(gpu, random, count, top_k, renormalize, scaled, shared):
    logits = random(3, count + 8)
    logits[:, count:] += 9  # The gate and the padding would win, if they took part.
    logits[0, :count] = (torch.randperm(count) - 256) / 64
    logits[1, :count], logits[1, count] = -1 - torch.randperm(count) % 256 / 2, -1
    scales = random(count) if scaled else None

    got, want = both(gpu, "route_and_weigh", logits, count, top_k, renormalize, scales, shared)

    assert got[0][0].tolist() == want[0][0].tolist()
    assert all(len(set(row)) == top_k + shared for row in got[0].tolist())
    assert torch.equal(logits.gather(1, got[0].long()), logits.gather(1, want[0].long()))
    untied = (got[0] == want[0]).all(1) | (not scaled)
    assert_close(got[1][untied], want[1][untied])


def test_one_nan_logit_spoils_its_token(gpu, random):
    logits = random(2, 40)
    logits[0, 33] = -torch.nan

    (_, weights), _ = both(gpu, "route", logits, 3, True)

    assert weights.isnan().all(1).tolist() == [True, False]


def test_add_gated(gpu, random):
    assert_close(*both(gpu, "add_gated", random(3, 1100), random(3, 1100), random(3, 13)[:, 5]))


@pytest.mark.parametrize("tokens", [1, 29])
@one_dtype
def test_nine_choices_of_which_every_token_shares_one(gpu, random, tokens):
    count, hidden, width = 10, 7, 2
    logits = random(tokens, count)
    logits[:, -1] = 3.5
    stacks = random(count, 2 * width, hidden, std=0.1), random(count, hidden, width, std=0.2)

    x, routes = random(tokens, hidden), route(logits, 9, True)

    assert_close(*both(gpu, "experts", x, *routes, *stacks, "gelu_tanh"))
    assert not gpu.counters(1).any()


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "formats"),
    [
        (1, 19, 5, (None, None)),
        (7, 72, 21, (None, None)),
        (1, 96, 32, PACKED),
        (1, 32, 96, PACKED),
        (1, 192, 32, ("int4", "int4")),
        (7, 160, 96, PACKED),
        (7, 416, 20, ("mxfp4", None)),
        *(
            pytest.param(tokens, 1120, 1056, PACKED, marks=needs_gpu)
            for tokens in (1, 13, 29, 70, 700)
        ),
    ],
)
@one_dtype
def test_clamped_experts(gpu, random, monkeypatch, tokens, hidden, width, formats):
    if gpu.device.type == "cpu":  # Few programs with several iterations: the interpreter is slow.
        for choice in ("up_tile", "down_tile"):
            monkeypatch.setattr(dispatch, choice, lambda *_: Tile(1, 64, 64))

    def stack(outputs, inputs, format):
        plain = random(4, outputs, inputs, std=3 * inputs**-0.5)
        if format != "mxfp4":
            return plain if format is None else quantize(plain, format, min(inputs, 64))
        # Neighbouring groups get other scales.
        steps = random(4, outputs, inputs // 32).exp2().repeat_interleave(32, 2)
        return quantize(plain * steps, format, 32)

    stacks = stack(2 * width, hidden, formats[0]), stack(hidden, width, formats[1])
    # Many gate and up values are beyond the clamps.
    biases = random(4, 2 * width, std=5), None if width == 96 else random(4, hidden, std=9)
    x, routes = random(tokens, hidden), route(random(tokens, 4), 3, True)
    fused = {"norm": Norm(random(hidden) / 4, 1e-2, 1.0), "residual": random(tokens, hidden)}

    options = {} if hidden == 32 else fused
    assert_close(*both(gpu, "clamped_experts", x, *routes, *stacks, *biases, **options))


@needs_gpu
@pytest.mark.parametrize("gpu", ["hopper"], indirect=True)
@pytest.mark.parametrize("tokens", [2, 37, 1500])
@pytest.mark.parametrize(
    ("activation", "dtype"),
    [("silu", torch.float16), (None, torch.bfloat16)],
    ids=str,
)
def test_wide_experts_with_uneven_loads(gpu, random, activation, tokens):
    """Sizes that Hopper's persistent kernel takes, though none is a multiple of its blocks."""
    count, hidden, width = 20, 712, 328
    up = random(count, width * (2 if activation else 1), hidden, std=hidden**-0.5)
    stacks = up, random(count, hidden, width, std=width**-0.5)
    # From experts that every token takes to ones that none does, with some on another rank.
    logits = random(tokens, count + 4) + torch.linspace(4, -4, count + 4, device=gpu.device).roll(7)
    x, (ids, weights) = random(tokens, hidden), route(logits, 6, True)
    fused = {"norm": Norm(random(hidden) / 4, 1e-2, 1.0), "residual": random(tokens, hidden) / 8}
    rest = weights, *stacks, (None, None), activation, False, count + 4

    assert_close(*both(gpu, "local_experts", x, ids - 4, *rest, **fused))
    none_here, _ = both(gpu, "local_experts", x, ids + count, *rest, **fused)
    assert torch.equal(none_here, fused["residual"])
