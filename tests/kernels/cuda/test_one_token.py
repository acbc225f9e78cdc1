"""The kernels that only a step of one token takes."""

import pytest
import torch

from fleetwing.core.cache import CacheSpec
from fleetwing.core.step import StepPlan
from fleetwing.kernels.cuda import bind_kernels
from fleetwing.kernels.cuda.gemm.gemv_hopper import small_gemv_tile
from fleetwing.kernels.cuda.qkv_attention import can_fuse
from fleetwing.ops.attention import CacheView
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.qkv_attention import AttentionParams
from fleetwing.ops.rope import Heads
from fleetwing.runner.inputs import StepShape, lay_out
from tests.kernels.cuda.reference import assert_close, both, widen

ON_GPU = torch.cuda.is_available()
LAYERS = {  # Query heads, KV heads, head size, rotated elements, window, and what else it has.
    "normed": (16, 8, 128, 128, None, "norm"),
    "odd group": (9, 3, 64, 64, None, "float16"),
    "large group, no RoPE": (24, 2, 128, 0, None, "norm"),
    "gated": (8, 1, 256, 64, None, "norm gate"),
    "sinks": (16, 2, 64, 64, 128, "sinks"),
    "capped": (2, 2, 256, 256, 100, "softcap"),
}
MATRICES = {  # Rows, inputs, and what is fused.
    "four rows a warp": (4098, 1024, "norm"),
    "gated": (2222, 1544, "norm gate bias residual"),
    "two rows a warp": (1030, 2048, "residual float16"),
    "widest": (1001, 4096, "norm out float16"),
    "one warp": (5, 72, "weightless bias"),
}


@pytest.fixture
def dtype(gpu, extras):
    if ON_GPU and not gpu.gluon:
        pytest.skip("these kernels are for Hopper")
    return torch.bfloat16 if ON_GPU and "float16" not in extras else torch.float16


def attend(ops, view, layout, qkv, cache, params):
    """The result of `attend_qkv` for the last position of row 1, and the slots that it may use."""
    plan = torch.from_numpy(ops["plan_attention"](layout, view.spec)).to(qkv.device)
    where = [view.slots.new_tensor(values) for values in (layout.rows, layout.starts)]
    return ops["attend_qkv"](qkv, cache, view._replace(plan=plan), *where, params), cache[1:]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotary", "window", "extras"), LAYERS.values(), ids=LAYERS
)
def test_attend_qkv(gpu, random, dtype, heads, kv_heads, dim, rotary, window, extras):
    spec = CacheSpec(heads, kv_heads, dim, str(dtype).removeprefix("torch."), window)
    kind = Heads(gated="gate" in extras)
    # At 0 and 64 the token's own key is alone in its split. At 40,000 a split has several blocks.
    for position in (0, 63, 64, 300, 40000) if ON_GPU else (70,):
        angles = 3 * random(position + 1, rotary // 2).float()
        norms = [Norm(random(dim, std=0.3), 1e-2, 1.0) if "norm" in extras else None for _ in "qk"]
        params = AttentionParams(
            torch.cat([angles.cos(), angles.sin()], 1) if rotary else None,
            *(*norms, kind, 1.5 * dim**-0.5, 2.0 if "softcap" in extras else 0.0),
            random(heads).float() + 3 if "sinks" in extras else None,
        )
        # Whatever the token may not read holds NaN, and so does its own slot.
        table = torch.zeros(2, position // 16 * 16 + 16, dtype=torch.int32, device=gpu.device)
        oldest = max(position + 1 - (window or position + 1), 0)
        table[1, oldest : position + 1] = 1 + torch.randperm(position + 1 - oldest)
        cache, slots = random(position + 2, kv_heads, 2, dim), table[1, position, None].clone()
        cache[0] = cache[slots] = torch.nan
        qkv = random(1, ((1 + kind.gated) * heads + 2 * kv_heads) * dim)
        view = CacheView(spec, table, slots, None, 1, True)
        layout = lay_out(StepPlan([1], [position], [1]), StepShape(1, True), 1)

        want = attend(REFERENCES, view, layout, *widen((qkv, cache, params)))
        got = attend(bind_kernels(gpu), view, layout, qkv, cache, params)

        assert can_fuse(gpu, cache, view, kind) == ON_GPU
        for ours, theirs in zip(got, want, strict=True):
            assert_close(ours, theirs)


@pytest.mark.skipif(not ON_GPU, reason="Gluon has no interpreter")
@pytest.mark.parametrize(("rows", "inputs", "extras"), MATRICES.values(), ids=MATRICES)
def test_small_matrices(gpu, random, dtype, rows, inputs, extras):
    outputs = rows // 2 if "gate" in extras else rows
    given = {
        "bias": random(rows),
        "norm": Norm(random(inputs), 1e-2, 1.0),
        "gate": "silu",
        "residual": random(1, outputs),
        "out": torch.empty(1, outputs, device=gpu.device),
    }
    options = {name: value for name, value in given.items() if name in extras}
    if "weightless" in extras:
        options["norm"] = Norm(None, 1e-2)
    x, weight = random(1, inputs), random(rows, inputs, std=inputs**-0.5)

    assert small_gemv_tile(gpu, x, weight, options.get("norm"), "gate" in extras)
    assert_close(*both(gpu, "linear", x, weight, **options), dtype)
