"""Small-batch GEMM for Hopper, in Gluon, which can prefetch weights before the PDL wait.

Activations and weights have the same type: 16 bits, or fp8 with a scale for each row or, in block
fp8, for each GROUP. Otherwise FORMAT names the weights' quantization, they are dequantized to the
activations' type, and each element of `weight` holds two codes.

At around 128 tokens this kernel stays above the time of reading the weights: each launch loses a
few microseconds at its start and end, and every program reads all activations from L2. A persistent
kernel fed by TMA is no faster there, with or without split-K, and prefetching weights into L2 is
slower.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from fleetwing.kernels.cuda.activation import activate
from fleetwing.kernels.cuda.device_info import is_last_to_arrive, wait_for_inputs
from fleetwing.kernels.cuda.gluon_names import thread_barrier
from fleetwing.kernels.cuda.quant.dequant_hopper import dequantize_and_mma, load_groups


@gluon.jit
def _weight_rows(
    block: gl.tensor,
    OUTPUTS: gl.constexpr,
    ROWS: gl.constexpr,
    GATE: gl.constexpr,
    layout: gl.constexpr,
) -> gl.tensor:
    """The weight rows of a block. With a GATE, gate and up rows alternate."""
    i = block * ROWS + gl.arange(0, ROWS, layout)
    if GATE is None:
        rows = gl.minimum(i, OUTPUTS - 1)
    else:
        rows = gl.minimum(i // 2, OUTPUTS - 1) + i % 2 * OUTPUTS
    return rows


@gluon.constexpr_function
def _copying(columns: int, bits: int, warps: int) -> Any:
    """The layout in which each thread copies 16 bytes."""
    run = 128 // bits
    across = min(columns // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def _buffers(
    like: gl.tensor, STAGES: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> "Any":
    """Allocate [STAGES, HEIGHT, WIDTH] of swizzled shared memory, of `like`'s element type."""
    BITS: gl.constexpr = like.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMASharedLayout(min(WIDTH * BITS // 8, 128), BITS)
    return gl.allocate_shared_memory(like.dtype.element_ty, [STAGES, HEIGHT, WIDTH], layout)


@gluon.jit
def _fetch(buffers: "Any", starts: gl.tensor, step: gl.tensor, mask: gl.tensor | None) -> None:
    """Start the copy of K block `step` into its stage of `buffers`."""
    async_copy.async_copy_global_to_shared(
        buffers.index(step % buffers.shape[0]),
        starts + step * buffers.shape[2],
        mask,
        cache_modifier=".cg",
    )


@gluon.jit
def _scale_buffers(STAGES: gl.constexpr, GROUPS: gl.constexpr, SIZE: gl.constexpr) -> "Any":
    """Allocate [STAGES * GROUPS, SIZE] of shared memory for the scales of tokens or rows."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [STAGES * GROUPS, SIZE], layout)


@gluon.jit
def _fetch_scales(buffers: "Any", starts: gl.tensor, step: gl.tensor, GROUPS: gl.constexpr) -> None:
    """Start the copy of the GROUPS scales that each token or row has in K block `step`."""
    for i in gl.static_range(GROUPS):
        group = step * GROUPS + i
        into = buffers.index(group % buffers.shape[0])
        async_copy.async_copy_global_to_shared(into, starts + group)


@gluon.jit
def _add_block_fp8(
    acc: gl.tensor, weights: "Any", values: "Any", scales: "Any", step: gl.tensor
) -> gl.tensor:
    """acc + weights @ values.T for K block `step`, scaling the sum of each 128 inputs."""
    GROUPS: gl.constexpr = weights.shape[1] // 128
    for i in gl.static_range(GROUPS):
        left, right = weights.slice(i * 128, 128, dim=1), values.slice(i * 128, 128, dim=1)
        part = hopper.warpgroup_mma(
            left, right.permute((1, 0)), gl.zeros_like(acc), use_acc=False, is_async=True
        )
        at = (step * GROUPS + i) % scales[0].shape[0]
        by_row = scales[0].index(at).load(gl.SliceLayout(1, acc.type.layout))
        by_token = scales[1].index(at).load(gl.SliceLayout(0, acc.type.layout))
        part = hopper.warpgroup_mma_wait(0, deps=[part])
        acc = gl.fma(part, by_row[:, None] * by_token[None, :], acc)
    return acc


@gluon.jit
def _epilogue(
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
    """Apply the bias, gated activation and residual to `y`, [tokens, rows], and store it."""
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
    offsets, mask = tokens * OUTPUTS + outputs, (tokens < count) & (outputs < OUTPUTS)
    y = y.to(out.dtype.element_ty)  # Before the residual is added, as in the large-batch kernels.
    if residual is not None:
        y += gl.load(residual + offsets, mask)
    gl.store(out + offsets, y, mask)


@gluon.jit(do_not_specialize=["count"])
def small_batch_gemm_hopper(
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
    """As `_small_batch_gemm` in linear.py: one program for each [TOKENS, ROWS] tile and split.

    A cp.async pipeline of STAGES buffers feeds the MMAs. Its first AHEAD blocks of weights are
    requested while the previous kernel is still computing `x`.
    """
    WARPS: gl.constexpr = gl.num_warps()
    STEPS: gl.constexpr = INPUTS // SPLITS // BLOCK
    AHEAD: gl.constexpr = STEPS if STEPS <= STAGES else STAGES - 1
    BITS: gl.constexpr = x.dtype.element_ty.primitive_bitwidth
    PACK: gl.constexpr = 1 if FORMAT is None else 2
    BLOCK_FP8: gl.constexpr = x_scales is not None and GROUP > 0
    copying: gl.constexpr = _copying(BLOCK, BITS, WARPS)
    reading: gl.constexpr = _copying(
        BLOCK // PACK, weight.dtype.element_ty.primitive_bitwidth, WARPS
    )
    # The weights are the left operand, for which warpgroup MMA needs 64 rows.
    mma_layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [WARPS, 1], [16, TOKENS, 256 // BITS]
    )
    storing: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [WARPS, 1], [1, 0])

    tiles = gl.cdiv(count, TOKENS)
    tile, split = gl.program_id(0) // SPLITS, gl.program_id(0) % SPLITS
    block, first_token = tile // tiles, tile % tiles * TOKENS
    first = split * (STEPS * BLOCK)
    rows = _weight_rows(block, OUTPUTS, ROWS, GATE, gl.SliceLayout(1, reading))
    weights = (
        weight + rows.to(gl.int64)[:, None] * (INPUTS // PACK) + split * (STEPS * BLOCK // PACK)
    )
    weights += gl.arange(0, BLOCK // PACK, gl.SliceLayout(0, reading))[None, :]
    tokens = first_token + gl.arange(0, TOKENS, gl.SliceLayout(1, copying))[:, None]
    values, valid = x + tokens * INPUTS + first, tokens < count
    values += gl.arange(0, BLOCK, gl.SliceLayout(0, copying))[None, :]
    weight_buffers = _buffers(weight, STAGES, ROWS, BLOCK // PACK)
    value_buffers = _buffers(x, STAGES, TOKENS, BLOCK)

    if BLOCK_FP8:
        GROUPS: gl.constexpr = BLOCK // GROUP
        flat: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
        # The rows of a block have equal scales, so read only its first row's.
        leaders = _weight_rows(block, OUTPUTS, ROWS, GATE, flat) // GROUP * GROUP
        members = gl.minimum(first_token + gl.arange(0, TOKENS, flat), count - 1)
        by_row = scales + leaders * (INPUTS // GROUP) + first // GROUP
        by_token = x_scales + members * (INPUTS // GROUP) + first // GROUP
        scale_buffers = _scale_buffers(STAGES, GROUPS, ROWS), _scale_buffers(STAGES, GROUPS, TOKENS)

    for early in gl.static_range(AHEAD):
        _fetch(weight_buffers, weights, early, None)
        if BLOCK_FP8:
            _fetch_scales(scale_buffers[0], by_row, early, GROUPS)
    scaled = _weight_rows(block, OUTPUTS, ROWS, GATE, gl.SliceLayout(1, mma_layout))
    groups: "Any" = ()  # noqa: UP037
    if GROUP and not BLOCK_FP8:
        groups = load_groups(scales, zeros, GROUP, scaled, first, INPUTS, BLOCK)
    elif scales is not None and not GROUP:
        row_scales = gl.load(scales + scaled)
    wait_for_inputs(PDL)
    for early in gl.static_range(AHEAD):
        _fetch(value_buffers, values, early, valid)
        if BLOCK_FP8:
            _fetch_scales(scale_buffers[1], by_token, early, GROUPS)
        async_copy.commit_group()

    acc = gl.zeros([ROWS, TOKENS], gl.float32, mma_layout)
    for step in range(STEPS):
        async_copy.wait_group(AHEAD - 1)
        thread_barrier()
        w, v = weight_buffers.index(step % STAGES), value_buffers.index(step % STAGES)
        if FORMAT is None and not BLOCK_FP8:
            adding = hopper.warpgroup_mma(w, v.permute((1, 0)), acc, is_async=True)
        if STEPS > AHEAD and step + AHEAD < STEPS:  # A branch never taken crashes Triton 3.6.
            _fetch(weight_buffers, weights, step + AHEAD, None)
            _fetch(value_buffers, values, step + AHEAD, valid)
            if BLOCK_FP8:
                _fetch_scales(scale_buffers[0], by_row, step + AHEAD, GROUPS)
                _fetch_scales(scale_buffers[1], by_token, step + AHEAD, GROUPS)
        async_copy.commit_group()
        if BLOCK_FP8:
            acc = _add_block_fp8(acc, w, v, scale_buffers, step)
        elif FORMAT is None:
            acc = hopper.warpgroup_mma_wait(0, deps=[adding])
        else:
            current = groups
            if GROUP:
                following = first + (step + 1) * BLOCK
                groups = load_groups(scales, zeros, GROUP, scaled, following, INPUTS, BLOCK)
            acc = dequantize_and_mma(acc, w, v, current, FORMAT)

    if scales is not None and not GROUP:
        acc *= row_scales[:, None]
    if x_scales is not None and not BLOCK_FP8:
        own = first_token + gl.arange(0, TOKENS, gl.SliceLayout(0, mma_layout))
        acc *= gl.load(x_scales + own, own < count)[None, :]
    y = gl.convert_layout(gl.permute(acc, (1, 0)), storing)
    if SPLITS == 1:
        _epilogue(y, bias, residual, out, block, first_token, count, OUTPUTS, GATE)
    else:
        within = gl.arange(0, TOKENS, gl.SliceLayout(1, storing))[:, None] * ROWS
        within += gl.arange(0, ROWS, gl.SliceLayout(0, storing))[None, :]
        parts = partials + tile * (SPLITS * TOKENS * ROWS) + within
        gl.store(parts + split * (TOKENS * ROWS), y)
        if is_last_to_arrive(counters + tile, SPLITS):
            y = gl.load(parts, cache_modifier=".cg")
            for other in gl.static_range(1, SPLITS):
                y += gl.load(parts + other * (TOKENS * ROWS), cache_modifier=".cg")
            _epilogue(y, bias, residual, out, block, first_token, count, OUTPUTS, GATE)
