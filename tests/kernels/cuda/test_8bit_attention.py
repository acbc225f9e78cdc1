"""Attention over an int8 or FP8 cache, at the sizes that reach Hopper's kernels."""

import numpy as np
import pytest
import torch

from fleetwing.core.cache import CacheSpec
from fleetwing.core.step import StepPlan
from fleetwing.kernels.cuda import bind_kernels
from fleetwing.kernels.cuda.attention import widening
from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.kernels.cuda.quant.formats import unpack
from fleetwing.ops.attention import CacheView
from fleetwing.ops.quantized import dense, quantize
from fleetwing.runner.inputs import StepShape, lay_out
from tests.kernels.cuda.reference import assert_close, widen
from tests.kernels.cuda.test_attention import check, quantize_cache, share_every_prefix  # noqa: F401

HEADS = {  # Query heads, KV heads, head size, window, softcap, format, op.
    "fp8": (32, 8, 128, None, 0.0, "fp8"),
    "int8, odd group": (28, 4, 128, None, 0.0, "int8"),
    "windowed sinks": (32, 4, 64, 128, 0.0, "fp8", "attend_or_sink"),
    "wide, gated": (24, 2, 256, None, 0.0, "fp8", "attend_gated"),
}


@pytest.fixture
def hopper(gpu):
    if not gpu.gluon:
        pytest.skip("test_attention.py has the Triton kernels")
    return gpu


@pytest.mark.parametrize(
    ("heads", "dtype"), [(h, torch.float16 if "int8" in h else torch.bfloat16) for h in HEADS]
)
def test_decodes_chunks_and_a_shared_prefix(hopper, gpu, random, dtype, heads, monkeypatch):
    shape, launched, launch = HEADS[heads], set(), gpu.launch

    def record(kernel, *args, **options):
        launched.add(kernel.__name__)
        launch(kernel, *args, **options)

    monkeypatch.setattr(gpu, "launch", record)
    lengths = [600, 531, 4000, 1, 31, 32, 33, 64, 65, *(1 + 37 * i % 300 for i in range(24))]
    decodes = [(length - 1, 1) for length in lengths]
    chunks, shared = [(3, 9), (0, 150), (301, 770)], [] if shape[3] else [(530, [0, 1, 2])]

    check(gpu, random, dtype, decodes, [], *shape)
    check(gpu, random, dtype, decodes + chunks, shared, *shape)
    # A workspace that ends within a chunk's keys.
    monkeypatch.setattr(widening, "BYTES_PER_TOKEN", 0)
    monkeypatch.setattr(widening, "FEWEST_BYTES", 4 * shape[1] * shape[2] * 672)
    check(gpu, random, dtype, decodes + chunks, shared, *shape)

    hoppers = {"decode_attention_hopper", "prefill_attention_hopper", "widen_spans"}
    assert launched >= hoppers


def attend_exactly_and_by_kernel(gpu, q, cache, entries):
    """Attend with `entries`, as (position, tokens), that all read the slots of `cache` in order."""
    (slots, kv_heads, _, dim), heads = cache.shape, q.shape[1]
    spec, cache = CacheSpec(heads, kv_heads, dim, "fp8"), quantize_cache(cache, "fp8")
    starts, counts = map(list, zip(*entries, strict=True))
    rows, ops = list(range(len(entries))), bind_kernels(gpu)
    layout = lay_out(
        StepPlan(rows, starts, counts), StepShape(len(q), len(q) == len(rows)), len(rows)
    )
    plan = torch.from_numpy(ops["plan_attention"](layout, spec)).to(gpu.device)
    table = torch.arange(slots, dtype=torch.int32, device=gpu.device).repeat(len(rows), 1)
    view = CacheView(spec, table, table[0], plan, layout.max_entries, layout.plain)

    positions = torch.cat([torch.arange(start, start + n) for start, n in entries]).to(gpu.device)
    hidden = (table[0] > positions[:, None])[:, None]
    exact, scale = [], 0.9 * dim**-0.5  # As in `check`, so that the same kernels serve.
    for head, queries in enumerate(q.double().chunk(kv_heads, 1)):
        k, v = widen(cache[:, head]).double().unbind(1)
        exact.append((queries @ k.T * scale).masked_fill(hidden, -torch.inf).softmax(-1) @ v)
    return ops["attend"](q, cache, view, scale), torch.cat(exact, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.parametrize("spread", [0.1, 3.0])
def test_100_000_tokens_are_as_accurate_as_a_few(hopper, gpu, dtype, spread):
    """Even attention over values with a mean shows a sum that stops growing, and uneven attention
    one that loses its small terms."""
    torch.manual_seed(0)
    cache = torch.randn(100_000, 8, 2, 128, device=gpu.device, dtype=dtype)
    cache[:, :, 1] += 0.5
    q = spread * torch.randn(64, 32, 128, device=gpu.device, dtype=dtype)
    decodes = [(99_999 - i, 1) for i in range(64)]

    for entries in decodes, decodes[:1], [(100_000 - 64, 64)]:
        tokens = sum(count for _, count in entries)
        assert_close(*attend_exactly_and_by_kernel(gpu, q[:tokens], cache, entries))


@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.parametrize(("q_size", "v_size"), [(1e7, 1e-9), (1e-7, 1e9)])
def test_numbers_beyond_the_range_of_float16(hopper, gpu, random, dtype, q_size, v_size):
    q, cache = random(64, 32, 128, std=2 * q_size), random(704, 8, 2, 128)
    cache *= random(704, 8, 2, 1).mul(0.3).exp2()  # So that a scale in the wrong place shows.
    cache[:, :, 0] /= q_size
    cache[:, :, 1] *= v_size
    cache[5, :, 1] = 0

    for entries in [(10 * i + 9, 1) for i in range(64)], [(636, 64)]:
        assert_close(*attend_exactly_and_by_kernel(gpu, q, cache, entries))


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_keys_that_many_blocks_read_are_widened_while_there_is_room(gpu, random, format):
    h100, spec = DeviceInfo(gpu.device, 132, 0, True), CacheSpec(6, 3, 32, format)
    ranges = [(2, 7, 50)] * 5 + [(0, 0, 90)] * 2 + [(1, 0, 40), (1, 0, 99), (1, 0, 100)] * 2
    q_blocks = np.array([(0, 0, *keys, 0, 0, 0) for keys in ranges], np.int32)
    cache, table = quantize(random(300, 3, 2, 32), format), torch.randperm(300).view(3, 100).int()
    workspace, table = random(160, 3, 2, 32), table.to(gpu.device)
    before = workspace.clone()

    spans, indices = widening.plan_spans(h100, spec, q_blocks, 128)
    plan = torch.from_numpy(spans).to(gpu.device)
    gpu.launch(
        widening.widen_spans, (5,), *unpack(gpu, cache)[:2], table, plan, workspace, 100, 0, 3, 32
    )

    assert spans[1:3].tolist() == [[2, 7, 50, 0], [1, 0, 64, 64]]
    assert indices.tolist() == [1] * 5 + [0] * 2 + [2] * 6
    assert torch.equal(workspace[:43], dense(cache[table[2, 7:50]]))
    assert torch.equal(workspace[64:128], dense(cache[table[1, :64]]))
    assert torch.equal(workspace[128:], before[128:])
