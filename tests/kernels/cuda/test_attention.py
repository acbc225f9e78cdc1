from dataclasses import replace

import numpy as np
import pytest
import torch

from fleetwing.core.cache import CacheSpec
from fleetwing.core.step import StepPlan
from fleetwing.kernels.cuda import bind_kernels
from fleetwing.kernels.cuda.attention import plan as attention_plan
from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.ops.attention import CacheView
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import quantize
from fleetwing.runner.inputs import StepShape, lay_out
from tests.kernels.cuda.reference import assert_close, widen

# (first position, tokens) for each entry, and the prefixes that they share.
STEPS = {
    "one long row": ([(1000, 1)], []),
    "decodes": ([(0, 1), (63, 1), (64, 1), (700, 1), (5, 1)], []),
    "many decodes": ([(7 * i * i % 200, 1) for i in range(17)], []),
    "chunks": ([(9, 1), (0, 2), (0, 150), (301, 70), (400, 1)], []),
    "shared": (
        [(600, 1), (20, 1), (530, 1), (3, 9), (600, 1), (290, 1), (257, 1)],
        [(530, [0, 2, 4]), (257, [5, 6])],
    ),
}
HEADS = {  # Query heads, KV heads, head size, window, softcap.
    "grouped": (8, 2, 128, None, 0.0),
    "odd group": (7, 1, 64, None, 0.0),
    "odd size, capped": (2, 2, 80, None, 2.0),
    "windowed": (4, 2, 32, 100, 0.0),
    "wide": (2, 1, 256, None, 0.0),
    "int8": (8, 2, 128, None, 0.0, "int8"),
    "fp8": (3, 3, 80, None, 0.0, "fp8"),
}
SINKS_AND_GATES = {
    "sinks": (6, 2, 64, None, 0.0, None, "attend_or_sink"),
    "gated": (6, 2, 80, None, 0.0, None, "attend_gated"),
}
LARGE = {
    "widest": (16, 2, 512, None, 0.0),
    "widest, windowed": (6, 2, 512, 100, 0.0),
    "wide, windowed": (4, 2, 256, 100, 0.0),
    "narrow window": (3, 3, 128, 5, 0.0),
    "windowed sinks": (16, 2, 64, 128, 0.0, None, "attend_or_sink"),
    "wide, gated": (16, 2, 256, None, 0.0, None, "attend_gated"),
}
CROWDED = {  # With 33 rows, enough to fill the GPU.
    "grouped": (32, 8, 128, None, 0.0),
    "odd group": (28, 4, 128, None, 0.0),
    "large group": (48, 4, 128, None, 0.0),
    "windowed": (5, 5, 128, 100, 0.0),
    "capped": (8, 4, 128, None, 2.0),
}


def quantize_cache(cache, format):
    """Kernels may round a dequantized number to the model's dtype, as the reference op does. The
    float32 oracle does not, so in bfloat16 the scales are powers of two, which leave it exact."""
    rows = quantize(cache, format)
    exact = replace(rows, scales=rows.scales.log2().round().exp2())
    return exact if cache.dtype == torch.bfloat16 else rows


def check(
    gpu,
    random,
    dtype,
    entries,
    shared,
    heads,
    kv_heads,
    dim,
    window,
    softcap,
    format=None,
    op=None,
):
    spec = CacheSpec(heads, kv_heads, dim, format or str(dtype).removeprefix("torch."), window)
    starts, counts = map(list, zip(*entries, strict=True))
    rows = list(range(len(entries)))[::-1]
    tokens, width = sum(counts), max(map(sum, entries))
    shape = StepShape(tokens + 3, tokens == len(rows) and not shared)
    layout = lay_out(StepPlan(rows, starts, counts, shared_prefixes=shared), shape, len(rows) + 1)

    # Whatever no token may see points at slot 0, which holds NaN.
    table = 1 + torch.randperm(len(rows) * width).view(len(rows), width).int()
    for length, members in shared:
        table[[rows[m] for m in members], :length] = table[rows[members[0]], :length].clone()
    for row, start, count in zip(rows, starts, counts, strict=True):
        table[row, start + count :] = 0
        table[row, : max(start - (window or width) + 1, 0)] = 0
    table = table.to(gpu.device)
    q, cache = random(shape.tokens, heads, dim, std=2), random(table.numel() + 1, kv_heads, 2, dim)
    cache[0] = torch.nan
    if format:
        cache = quantize_cache(cache, format)

    gate, sinks = random(shape.tokens, 2 * heads + 3, dim)[:, 1 : 2 * heads : 2], random(heads) + 5
    own = [
        (row, start + i) for row, (start, n) in zip(rows, entries, strict=True) for i in range(n)
    ]
    where = torch.tensor(own + [(0, 0)] * 3, dtype=torch.int32, device=gpu.device).unbind(1)
    scale = 0.9 * dim**-0.5
    more = {"attend_gated": (scale, gate), "attend_or_sink": (*where, scale, sinks.float())}

    def attend(ops, q, cache):
        plan = torch.from_numpy(ops["plan_attention"](layout, spec)).to(gpu.device)
        view = CacheView(spec, table, table[0], plan, layout.max_entries, layout.plain)
        return ops[op or "attend"](q, cache, view, *more.get(op, (scale, softcap)))[:tokens]

    want = attend(REFERENCES, *widen((q, cache)))
    assert_close(attend(bind_kernels(gpu), q, cache), want)
    assert not gpu.counters(1).any()


@pytest.fixture(autouse=True)
def share_every_prefix(monkeypatch):
    monkeypatch.setattr(attention_plan, "MIN_SAVED_BYTES", 0)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("heads", HEADS)
def test_attend(gpu, random, dtype, step, heads):
    check(gpu, random, dtype, *STEPS[step], *HEADS[heads])


@pytest.mark.parametrize("heads", SINKS_AND_GATES)
def test_sinks_and_gates(gpu, random, dtype, heads):
    entries = [(260, 1), (257, 1), (3, 9), (5, 1), (130, 1)]

    check(gpu, random, dtype, entries, [(257, [0, 1])], *SINKS_AND_GATES[heads])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no Hopper kernel")
@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.parametrize("heads", LARGE)
def test_wide_heads_and_windows(gpu, random, dtype, heads):
    entries = [(600, 1), (530, 1), (5, 1), (0, 2), (0, 150), (301, 2070)]
    shared = [] if LARGE[heads][3] else [(530, [0, 1])]

    check(gpu, random, dtype, entries, shared, *LARGE[heads])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no Hopper kernel")
@pytest.mark.parametrize("dtype", [torch.bfloat16])
def test_later_keys_may_outweigh_all_earlier_ones(gpu, random, dtype):
    def spread(*shape, std=1.0):  # Scores then differ by far more than the softmax's SLACK.
        return random(*shape, std=std**3)

    entries = [(1100, 1), (1200, 1), (300, 900)]

    check(gpu, spread, dtype, entries, [(1030, [0, 1])], *HEADS["grouped"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")
def test_attend_with_more_query_blocks_than_multiprocessors(gpu, random, dtype):
    entries = [(1100 + i, 1) for i in range(70)] + [(1500, 2100), (0, 777)]

    check(gpu, random, dtype, entries, [(1030, list(range(67)))], *HEADS["grouped"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no Hopper kernel")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("heads", CROWDED)
def test_many_rows(gpu, random, dtype, heads, monkeypatch):
    shape, launched, launch = CROWDED[heads], set(), gpu.launch

    def record(kernel, *args, **options):
        launched.add(kernel.__name__)
        launch(kernel, *args, **options)

    monkeypatch.setattr(gpu, "launch", record)
    lengths = [600, 531, 9000, 1, 31, 32, 33, 64, 65, *(1 + 37 * i % 300 for i in range(24))]
    decodes = [(length - 1, 1) for length in lengths]

    check(gpu, random, dtype, decodes, [], *shape)
    check(gpu, random, dtype, [*decodes, (3, 9)], [] if shape[3] else [(530, [0, 1, 2])], *shape)

    assert ("decode_attention_hopper" in launched) == (gpu.gluon and heads != "capped")


def test_a_long_row_of_wide_heads_is_cut_into_no_more_splits_than_pay():
    gpu, spec = DeviceInfo(torch.device("cpu"), 132, 0, False), CacheSpec(16, 2, 256, "float16")
    layout = lay_out(StepPlan([0], [8191], [1]), StepShape(1, True), 1)

    splits = attention_plan.plan_attention(gpu, layout, spec).reshape(-1, 8)

    assert sorted(map(tuple, splits[splits[:, 3] > 0, 2:4])) == [
        (first, first + 256) for first in range(0, 8192, 256)
    ]


def test_rows_are_cut_into_even_shares_and_what_is_left_over_runs_last():
    gpu, spec = DeviceInfo(torch.device("cpu"), 132, 0, False), CacheSpec(32, 8, 128, "float16")
    layout = lay_out(StepPlan(list(range(32)), [2111] * 32, [1] * 32), StepShape(32, True), 32)

    splits = attention_plan.plan_attention(gpu, layout, spec).reshape(-1, 8)

    # 132 splits run at once, so five equal ones for each row would take two whole waves.
    assert (splits[:, 3] - splits[:, 2]).tolist() == [512] * 128 + [64] * 32 + [0] * 4


@pytest.mark.parametrize(
    ("hopper", "own", "jobs"), [(True, 1, 128), (True, 150, 64), (False, 150, 128)]
)
def test_a_shared_prefix_leaves_sms_to_the_rows_own_keys(hopper, own, jobs):
    gpu, spec = DeviceInfo(torch.device("cpu"), 132, 0, hopper), CacheSpec(32, 8, 128, "float16")
    rows = list(range(256))
    step = StepPlan(rows, [4096 + own] * 256, [1] * 256, shared_prefixes=[(4096, rows)])

    plan = attention_plan.plan_attention(gpu, lay_out(step, StepShape(256, False), 256), spec)

    sizes = attention_plan.plan_sizes(gpu, spec, 256, 256, False)
    assert plan[sizes.q_blocks_at - 1] * spec.kv_heads == jobs


@pytest.mark.parametrize("seed", range(50))
def test_a_plan_fits_the_room_that_its_shape_gives_it(gpu, seed):
    rng = np.random.default_rng(seed)
    size, group = int(rng.integers(2, 200)), int(rng.choice([1, 3, 16, 71]))
    counts = np.where(rng.random(size) < rng.random(), 1, rng.integers(2, 300, size))
    decoding = rng.permutation(np.flatnonzero(counts == 1))
    groups = np.array_split(decoding, max(len(decoding) // rng.integers(2, 50), 1))
    shared = [(4096, members.tolist()) for members in groups if len(members) > 1]
    starts = rng.integers(4096, 50_000, size).tolist()
    plan = StepPlan(list(range(size)), starts, counts.tolist(), shared_prefixes=shared)
    layout = lay_out(plan, StepShape(int(counts.sum()), False), size)
    spec = CacheSpec(group, 1, 128, "float16")

    array = attention_plan.plan_attention(gpu, layout, spec)

    sizes = attention_plan.plan_sizes(gpu, spec, layout.tokens, size, False)
    splits = array[: sizes.members_at].reshape(-1, 8)
    q_blocks = array[sizes.q_blocks_at :].reshape(-1, 8)[: array[sizes.q_blocks_at - 1]]
    assert (splits[:, 5] + splits[:, 6]).max() <= sizes.partials
    assert q_blocks[q_blocks[:, 6] < 0, 1].sum() == counts[counts > 1].sum()
    prefixes = q_blocks[q_blocks[:, 6] >= 0]
    keys = (splits[:, 3] - splits[:, 2]).sum() + prefixes[:, 1] @ (prefixes[:, 4] - prefixes[:, 3])
    assert keys == (layout.starts[decoding] + 1).sum()
