"""`_few_tokens` of linear.py, in Gluon, where weights can fill the pipeline before tokens exist.

Tokens and weights have one type: 16 bits, or fp8 with a scale for each row. Or else FORMAT names
the codes of weights that are decoded to the tokens' type, and each element of `weight` is a pair.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from fleetwing.kernels.cuda.activation import activate
from fleetwing.kernels.cuda.card import is_last_to_arrive, wait_for_inputs
from fleetwing.kernels.cuda.quantized_hopper import add_decoded, load_groups


@gluon.jit
def _weight_rows(
    block: gl.tensor,
    OUTPUTS: gl.constexpr,
    ROWS: gl.constexpr,
    GATE: gl.constexpr,
    layout: gl.constexpr,
) -> gl.tensor:
    i = block * ROWS + gl.arange(0, ROWS, layout)
    if GATE is None:
        rows = gl.minimum(i, OUTPUTS - 1)
    else:
        rows = gl.minimum(i // 2, OUTPUTS - 1) + i % 2 * OUTPUTS
    return rows


@gluon.constexpr_function
def _copying(columns: int, bits: int, warps: int) -> Any:
    """A thread copies 16 bytes."""
    run = 128 // bits
    across = min(columns // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def _buffers(
    like: gl.tensor, STAGES: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> "Any":
    BITS: gl.constexpr = like.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMASharedLayout(min(WIDTH * BITS // 8, 128), BITS)
    return gl.allocate_shared_memory(like.dtype.element_ty, [STAGES, HEIGHT, WIDTH], layout)


@gluon.jit
def _fetch(buffers: "Any", starts: gl.tensor, turn: gl.tensor, mask: gl.tensor | None) -> None:
    async_copy.async_copy_global_to_shared(
        buffers.index(turn % buffers.shape[0]),
        starts + turn * buffers.shape[2],
        mask,
        cache_modifier=".cg",
    )


@gluon.jit
def _finish(
    y: gl.tensor,
    bias: gl.tensor | None,
    residual: gl.tensor | None,
    out: gl.tensor,
    block: gl.tensor,
    first_token: gl.tensor,
    count: gl.tensor,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
) -> None:
    if bias is not None:
        rows = _weight_rows(block, OUTPUTS, y.shape[1], GATE, gl.SliceLayout(0, y.type.layout))
        y += gl.load(bias + rows).to(gl.float32)[None, :]
    if GATE is not None:
        gate, up = gl.split(gl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = activate(gate, GATE) * up
    tokens = first_token + gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    outputs = (
        block * y.shape[1] + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    )
    places, mask = tokens * OUTPUTS + outputs, (tokens < count) & (outputs < OUTPUTS)
    if residual is not None:
        y += gl.load(residual + places, mask).to(gl.float32)
    gl.store(out + places, y.to(out.dtype.element_ty), mask)


@gluon.jit(do_not_specialize=["count"])
def few_tokens_on_hopper(
    x: gl.tensor,
    x_scales: gl.tensor | None,
    weight: gl.tensor,
    scales: gl.tensor | None,
    zeros: gl.tensor | None,
    GROUP: gl.constexpr,
    FORMAT: gl.constexpr,
    bias: gl.tensor | None,
    residual: gl.tensor | None,
    out: gl.tensor,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
    count: int,
    partials: gl.tensor | None,
    counters: gl.tensor,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK: gl.constexpr,
    SPLITS: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    TURNS: gl.constexpr = INPUTS // SPLITS // BLOCK
    AHEAD: gl.constexpr = TURNS if TURNS <= STAGES else STAGES - 1
    BITS: gl.constexpr = x.dtype.element_ty.primitive_bitwidth
    PACK: gl.constexpr = 1 if FORMAT is None else 2
    copying: gl.constexpr = _copying(BLOCK, BITS, WARPS)
    reading: gl.constexpr = _copying(
        BLOCK // PACK, weight.dtype.element_ty.primitive_bitwidth, WARPS
    )
    # The weights go on the left, where Hopper's products want 64 rows.
    product: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, TOKENS, 256 // BITS])
    storing: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [WARPS, 1], [1, 0])

    tiles = gl.cdiv(count, TOKENS)
    tile, split = gl.program_id(0) // SPLITS, gl.program_id(0) % SPLITS
    block, first_token = tile // tiles, tile % tiles * TOKENS
    first = split * (TURNS * BLOCK)
    rows = _weight_rows(block, OUTPUTS, ROWS, GATE, gl.SliceLayout(1, reading))
    weights = (
        weight + rows.to(gl.int64)[:, None] * (INPUTS // PACK) + split * (TURNS * BLOCK // PACK)
    )
    weights += gl.arange(0, BLOCK // PACK, gl.SliceLayout(0, reading))[None, :]
    tokens = first_token + gl.arange(0, TOKENS, gl.SliceLayout(1, copying))[:, None]
    values, real = x + tokens * INPUTS + first, tokens < count
    values += gl.arange(0, BLOCK, gl.SliceLayout(0, copying))[None, :]
    weight_buffers = _buffers(weight, STAGES, ROWS, BLOCK // PACK)
    value_buffers = _buffers(x, STAGES, TOKENS, BLOCK)

    for early in gl.static_range(AHEAD):
        _fetch(weight_buffers, weights, early, None)
    scaled = _weight_rows(block, OUTPUTS, ROWS, GATE, gl.SliceLayout(1, product))
    groups: "Any" = ()  # noqa: UP037
    if GROUP:
        groups = load_groups(scales, zeros, GROUP, scaled, first, INPUTS, BLOCK)
    elif scales is not None:
        steps = gl.load(scales + scaled)
    wait_for_inputs(PDL)
    for early in gl.static_range(AHEAD):
        _fetch(value_buffers, values, early, real)
        async_copy.commit_group()

    total = gl.zeros([ROWS, TOKENS], gl.float32, product)
    for turn in range(TURNS):
        async_copy.wait_group(AHEAD - 1)
        gl.thread_barrier()
        w, v = weight_buffers.index(turn % STAGES), value_buffers.index(turn % STAGES)
        if FORMAT is None:
            adding = hopper.warpgroup_mma(w, v.permute((1, 0)), total, is_async=True)
        if TURNS > AHEAD and turn + AHEAD < TURNS:  # A branch never taken crashes Triton 3.6.
            _fetch(weight_buffers, weights, turn + AHEAD, None)
            _fetch(value_buffers, values, turn + AHEAD, real)
        async_copy.commit_group()
        if FORMAT is None:
            total = hopper.warpgroup_mma_wait(0, deps=[adding])
        else:
            current = groups
            if GROUP:
                following = first + (turn + 1) * BLOCK
                groups = load_groups(scales, zeros, GROUP, scaled, following, INPUTS, BLOCK)
            total = add_decoded(total, w, v, current, FORMAT)

    if scales is not None and not GROUP:
        total *= steps[:, None]
    if x_scales is not None:
        own = first_token + gl.arange(0, TOKENS, gl.SliceLayout(0, product))
        total *= gl.load(x_scales + own, own < count)[None, :]
    y = gl.convert_layout(gl.permute(total, (1, 0)), storing)
    if SPLITS == 1:
        _finish(y, bias, residual, out, block, first_token, count, OUTPUTS, GATE)
    else:
        within = gl.arange(0, TOKENS, gl.SliceLayout(1, storing))[:, None] * ROWS
        within += gl.arange(0, ROWS, gl.SliceLayout(0, storing))[None, :]
        parts = partials + tile * (SPLITS * TOKENS * ROWS) + within
        gl.store(parts + split * (TOKENS * ROWS), y)
        if is_last_to_arrive(counters + tile, SPLITS):
            y = gl.load(parts, cache_modifier=".cg")
            for other in gl.static_range(1, SPLITS):
                y += gl.load(parts + other * (TOKENS * ROWS), cache_modifier=".cg")
            _finish(y, bias, residual, out, block, first_token, count, OUTPUTS, GATE)
