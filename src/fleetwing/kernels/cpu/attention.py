"""Attention over token slots. It reads the reference's plan."""

from torch import Tensor

from fleetwing.kernels.cpu.launcher import FLOATS, Launcher, indices
from fleetwing.ops.attention import CacheView
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import Rows

PANELS = 4  # Of queries in a task. They share the work of laying out each block of keys.
MAX_HEAD_DIM = 512  # Buffers are on the stack.
SHORT_CONTEXT = 256  # A launch cannot see lengths, so this stands for them in judging its work.


def cache_parts(cache: Rows) -> tuple[str, Tensor, Tensor | None] | None:
    """What the cache holds, its values and their scales. None if the kernels cannot use it."""
    dim = cache.shape[-1]
    if isinstance(cache, Tensor):
        usable = cache.dtype in FLOATS and cache.is_contiguous() and dim <= MAX_HEAD_DIM
        return (FLOATS[cache.dtype], cache, None) if usable else None
    usable = cache.zeros is None and cache.group == dim <= MAX_HEAD_DIM
    if not (usable and cache.values.is_contiguous() and cache.scales.is_contiguous()):
        return None
    return cache.format, cache.values, cache.scales


def attend(
    cpu: Launcher, q: Tensor, cache: Rows, view: CacheView, scale: float, softcap: float = 0.0
) -> Tensor:
    parts = cache_parts(cache)
    if parts is None or q.dtype not in FLOATS:
        return REFERENCES["attend"](q, cache, view, scale, softcap)
    kind, values, scales = parts
    (tokens, heads, dim), kv_heads = q.shape, cache.shape[1]
    group, entries, positions = heads // kv_heads, view.plan.shape[0] // 4, view.table.shape[1]
    block = PANELS * cpu.isa.panel
    most_blocks = entries + max(tokens * group - entries, 0) // block
    if view.plain and group <= block:
        most_blocks = entries
    out = cpu.empty(q.dtype, tokens, heads, dim)
    cpu.launch(
        ("attention.attend", FLOATS[q.dtype], kind, dim, group), most_blocks * kv_heads,
        q.nbytes * SHORT_CONTEXT,
        q.contiguous(), out, values, scales, indices(view.table), view.plan,
        entries, positions, kv_heads, view.spec.window or positions, float(scale), float(softcap),
    )  # fmt: skip
    return out
