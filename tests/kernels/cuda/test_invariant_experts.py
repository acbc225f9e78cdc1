"""With `invariant`, a token's result from routing and experts does not depend on the batch."""

from dataclasses import replace

import pytest
import torch

from fleetwing.kernels.cuda import bind_kernels
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import quantize
from fleetwing.ops.random_quantized import random_quantized

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="the order of sums is the GPU's"),
    pytest.mark.parametrize("gpu", ["hopper"], indirect=True),
    pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str),
]
EXPERTS, HIDDEN, WIDTH, TOP_K = 16, 1024, 768, 2
COUNTS = 1, 40, 600  # Each takes another tile, which costs a compile.


def make_stack(random, outputs, inputs, format):
    plain = random(EXPERTS, outputs, inputs, std=inputs**-0.5)
    if format in ("block_fp8", "nvfp4"):
        return random_quantized(plain.shape, format, plain.dtype, plain.device, inputs**-0.5)
    return quantize(plain, format, 32 if format == "mxfp4" else 128) if format else plain


def varying_counts(gpu, random, op, format):
    """The sizes of batch in which some token's result is not the one it has in the largest."""
    kernels, sides = bind_kernels(gpu), 1 if op == "squared_relu_experts" else 2
    stacks = [
        make_stack(random, *shape, format) for shape in ((sides * WIDTH, HIDDEN), (HIDDEN, WIDTH))
    ]
    more = {
        "squared_relu_experts": (),
        "clamped_experts": (random(EXPERTS, 2 * WIDTH), random(EXPERTS, HIDDEN)),
    }.get(op, ("silu",))
    x, logits = random(COUNTS[-1], HIDDEN), random(COUNTS[-1], EXPERTS + 8)
    norm = Norm(random(HIDDEN), 1e-5)

    def run(tokens):
        # The last expert is a shared one.
        routes = kernels["route_and_weigh"](logits[tokens], EXPERTS - 1, TOP_K, True, None, True)
        return kernels[op](x[tokens], *routes, *stacks, *more, norm=norm, residual=x[tokens] / 8)

    with gpu.compiling():
        for count in COUNTS:
            run(torch.arange(count))
    whole = run(torch.arange(len(x)))
    assert whole.isfinite().all()
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return [
        count
        for count in COUNTS
        if not all(torch.equal(run(some), whole[some]) for some in order.split(count)[:8])
    ]


@pytest.mark.parametrize(
    ("op", "format"),
    [
        *(("experts", format) for format in (None, "int4", "block_fp8")),
        ("squared_relu_experts", "nvfp4"),
        ("clamped_experts", "mxfp4"),
    ],
)
def test_a_token_has_one_result_in_any_batch(gpu, random, op, format):
    assert varying_counts(replace(gpu, invariant=True), random, op, format) == []


def test_without_the_mode_it_has_another_alone(gpu, random):
    assert 1 in varying_counts(gpu, random, "experts", None)
