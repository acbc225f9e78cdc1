"""With `gpu.invariant`, a token's attention is the same to the bit in any step."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from fleetwing.core.cache import CacheSpec
from fleetwing.core.step import StepPlan
from fleetwing.kernels.cuda import bind_kernels
from fleetwing.kernels.cuda.attention import invariant_plan
from fleetwing.kernels.cuda.latent import invariant_plan as latent_plan
from fleetwing.ops.attention import CacheView
from fleetwing.ops.encoder import TextBlocks, text_blocks
from fleetwing.ops.indexer import KeyNorm
from fleetwing.ops.latent_attention import LatentRows, LatentShape, LatentView, Rotation
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import dense, quantize
from fleetwing.runner.inputs import StepShape, lay_out
from tests.kernels.cuda.reference import assert_close, widen

ON_GPU = torch.cuda.is_available()
HALF = pytest.mark.parametrize("dtype", [torch.bfloat16 if ON_GPU else torch.float16])
LENGTH = 2700 if ON_GPU else 200
HEADS = {  # Query heads, KV heads, head size, window, softcap, the cache's format, op.
    "odd, windowed sinks": (3, 1, 24, 70, 0.0, None, "attend_or_sink"),
    "fp8, capped": (2, 1, 32, None, 2.0, "fp8", "attend"),
}
if ON_GPU:
    HEADS = {
        "grouped": (32, 8, 128, None, 0.0, None, "attend"),
        "fp8, odd group": (28, 4, 128, None, 0.0, "fp8", "attend"),
        "windowed sinks": (16, 2, 64, 128, 0.0, None, "attend_or_sink"),
        "odd size, capped": (2, 2, 80, 1000, 2.0, None, "attend"),
        "wide, gated": (16, 2, 256, None, 0.0, None, "attend_gated"),
    }


def dot_in_float64(builder, a, b, acc, *_):
    """NumPy's float32 product of a row depends on where the row lies, unlike a GPU's."""
    exact = a.data.astype(np.float64) @ b.data.astype(np.float64) + acc.data
    return interpreter.TensorHandle(exact.astype(acc.data.dtype), acc.dtype.scalar)


@pytest.fixture
def invariant(gpu, monkeypatch):
    if ON_GPU and not gpu.hopper:
        pytest.skip("the mode needs Hopper")
    if not ON_GPU:
        monkeypatch.setattr(invariant_plan, "SEGMENT", 64)
        monkeypatch.setattr(latent_plan, "FEWEST_KEYS", 64)
        monkeypatch.setattr(latent_plan, "BATCH_TOKENS", 48)
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_in_float64)
    return replace(gpu, invariant=True)


def steps(rng):
    """Lists of (first position, tokens): a whole prompt, then chunks, decodes and drafts of it."""
    yield [(0, LENGTH)]
    cuts = [0, *sorted(rng.choice(range(1, LENGTH), 4, replace=False).tolist()), LENGTH]
    yield [(LENGTH - 2, 1), *zip(cuts, np.diff(cuts).tolist(), strict=False)]
    yield [(LENGTH - 1, 1)]
    edges = [0, 63, 64, 127, 128] + [511, 512, 1023, 1024, 2040] * ON_GPU
    yield [(p, 1) for p in edges + rng.integers(0, LENGTH, 200 if ON_GPU else 2).tolist()]


def layout_of(entries, rows=None):
    starts, counts = map(list, zip(*entries, strict=True))
    shape = StepShape(sum(counts), max(counts) == 1)
    return lay_out(StepPlan(rows or list(range(len(entries))), starts, counts), shape, len(entries))


def positions_of(entries, device):
    return torch.cat([torch.arange(p, p + n, dtype=torch.int32) for p, n in entries]).to(device)


class Sequence:
    """One sequence's queries and cache. Each entry of a step is a copy of a part of it."""

    def __init__(self, random, heads, kv_heads, dim, window, softcap, format, op):
        self.q, self.gate = random(LENGTH, heads, dim, std=2), random(LENGTH, heads, dim)
        self.sinks, cache = random(heads).float() + 3, random(LENGTH + 1, kv_heads, 2, dim)
        cache[LENGTH] = torch.nan  # For the positions that an entry must not read.
        self.cache, self.softcap, self.op = (
            quantize(cache, format) if format else cache,
            softcap,
            op,
        )
        dtype = format or str(cache.dtype).removeprefix("torch.")
        self.spec = CacheSpec(heads, kv_heads, dim, dtype, window)

    def attend(self, ops, entries, accepted=0, convert=lambda x: x):
        """The plan is made `accepted` positions too early, and corrected as after drafts."""
        device, layout = self.q.device, layout_of([(p - accepted, n) for p, n in entries])
        plan = ops["plan_attention"](layout, self.spec)
        if accepted:
            found = ops["attention_corrections"](plan, layout, self.spec, accepted + 1)
            plan[found.cells] = found.values[:, accepted]
        table = torch.full((len(entries), LENGTH + -LENGTH % 16), LENGTH, dtype=torch.int32)
        for row, (start, count) in enumerate(entries):
            oldest = max(start + 1 - (self.spec.window or LENGTH), 0)
            table[row, oldest : start + count] = torch.arange(oldest, start + count)
        table, plan = table.to(device), torch.from_numpy(plan).to(device)
        view = CacheView(self.spec, table, table[0], plan, layout.max_entries, layout.plain)
        positions = positions_of(entries, device)
        rows = torch.tensor(layout.rows.repeat(layout.counts), device=device)
        scale = 0.9 * self.spec.head_dim**-0.5
        more = {
            "attend": (scale, self.softcap),
            "attend_gated": (scale, self.gate[positions]),
            "attend_or_sink": (rows, positions, scale, self.sinks),
        }
        return ops[self.op](*convert((self.q[positions], self.cache)), view, *more[self.op])


def varying_steps(attend, device):
    """The steps in which some token differs from that of the whole prompt."""
    prompt, *others = steps(np.random.default_rng(0))
    whole = attend(prompt)
    differ = [e for e in others if not torch.equal(attend(e), whole[positions_of(e, device)])]
    drafted = [(p, 1) for p in (65, 130, LENGTH - 1, *[515, 641, 1026] * ON_GPU)]
    if not torch.equal(attend(drafted, 5), whole[positions_of(drafted, device)]):
        differ.append(drafted)
    return differ


@pytest.mark.parametrize("heads", HEADS)
def test_a_token_gets_one_result_in_any_step(invariant, random, dtype, heads):
    if ON_GPU and dtype == torch.float32 and heads != "windowed sinks":
        pytest.skip("float32 compiles slowly, and has one tile for all shapes")
    sequence, ops = Sequence(random, *HEADS[heads]), bind_kernels(invariant)

    assert varying_steps(lambda *step: sequence.attend(ops, *step), invariant.device) == []

    last = [(LENGTH - 40, 40)]
    assert_close(sequence.attend(ops, last), sequence.attend(REFERENCES, last, 0, widen))
    assert not invariant.counters(1).any()


@HALF
def test_the_usual_kernels_vary(gpu, invariant, random, dtype):
    sequence, ops = Sequence(random, *next(iter(HEADS.values()))), bind_kernels(gpu)

    assert varying_steps(lambda *step: sequence.attend(ops, *step), gpu.device)


class LatentSequence:
    """As `Sequence`. Every step writes its tokens' latents again, to the same slots."""

    def __init__(self, random, shape, format):
        heads, rank, rope_dim, nope_dim, value_dim, _ = self.shape = shape
        self.index_heads, index_dim = (32, 128) if ON_GPU else (2, 16)
        self.widths = heads * (nope_dim + rope_dim), rank + rope_dim
        self.widths += self.index_heads * index_dim, index_dim, self.index_heads
        self.inputs, self.rope = random(LENGTH, sum(self.widths)), random(LENGTH, rope_dim, std=0.7)
        latents, rope_keys, index_keys = (random(LENGTH, n) for n in (rank, rope_dim, index_dim))
        if format:
            latents, index_keys = quantize(latents, format), quantize(index_keys, format)
        self.cache = LatentRows(latents, rope_keys, index_keys)
        self.up = random(heads, nope_dim + value_dim, rank, std=rank**-0.5)
        self.norm, self.key_norm = Norm(random(rank), 1e-5), KeyNorm(*random(2, index_dim), 1e-5)

    def attend(self, ops, entries, accepted=0):
        device, layout = self.up.device, layout_of([(p - accepted, n) for p, n in entries])
        planned = layout, self.shape, self.up.dtype
        plan = ops["plan_latent"](*planned)
        if accepted:
            found = ops["latent_corrections"](plan, *planned, accepted + 1)
            plan[found.cells] = found.values[:, accepted]
        table = torch.arange(LENGTH + -LENGTH % 16).int().repeat(len(entries), 1).to(device)
        positions = positions_of(entries, device)
        view = LatentView(self.shape, table, positions, torch.from_numpy(plan).to(device), layout)
        q, kv, *indexing = self.inputs[positions].split(self.widths, 1)
        rotation, picks = Rotation(self.rope.float(), positions, True), None
        if self.shape.top_k:
            picks = ops["pick_keys"](
                *indexing, self.cache.index_keys, view, rotation, self.key_norm
            )
        scale = 2 * self.shape.nope_dim**-0.5
        return ops["attend_latent"](
            q, kv, self.cache, view, rotation, self.norm, self.up, scale, picks
        )


LATENTS = {"sparse": (LatentShape(2, 32, 16, 16, 16, top_k=150), None)}
if ON_GPU:
    LATENTS = {
        "dense, fp8": (LatentShape(20, 512, 64, 192, 256), "fp8"),
        "sparse": (LatentShape(16, 512, 64, 128, 128, top_k=2048), None),
    }


@HALF
@pytest.mark.parametrize("kind", LATENTS)
def test_latent_attention_gives_a_token_one_result(gpu, invariant, random, dtype, kind):
    sequence, ops, usual = (
        LatentSequence(random, *LATENTS[kind]),
        *map(bind_kernels, (invariant, gpu)),
    )

    assert varying_steps(lambda *step: sequence.attend(ops, *step), gpu.device) == []

    last = [(LENGTH - 20, 20)]
    got, want = sequence.attend(ops, last), sequence.attend(usual, last)
    assert_close(got, want.float())
    assert not torch.equal(got, want)


@HALF
@pytest.mark.parametrize("format", [None, "fp8"])
def test_rope_and_the_cache_write_give_a_token_one_result(invariant, random, format):
    count, ops = 300 if ON_GPU else 3, bind_kernels(invariant)
    qkv, rope, norm = random(count, 48 * 128), random(count, 128).float(), Norm(random(128), 1e-5)
    positions = torch.arange(count, dtype=torch.int32, device=invariant.device)

    def in_steps_of(size):
        cache = quantize(random(count, 8, 2, 128), format) if format else random(count, 8, 2, 128)
        steps = zip(qkv.split(size), positions.split(size), strict=True)
        q = [ops["rope_and_store"](x, cache, at, at, rope, norm, norm) for x, at in steps]
        return torch.cat(q), dense(cache)

    torch.testing.assert_close(in_steps_of(1), in_steps_of(count), rtol=0, atol=0)


@HALF
def test_an_encoder_gives_a_text_one_result(invariant, random):
    qkv, ops = random(160, 3, 2, 64), bind_kernels(invariant)

    def attend(qkv, lengths):
        blocks = torch.from_numpy(text_blocks(np.array(lengths))).to(qkv.device, torch.int32)
        return ops["attend_texts"](qkv, TextBlocks(blocks, blocks.new_tensor([len(blocks)])), 0.1)

    assert torch.equal(attend(qkv, [7, 150, 3])[7:157], attend(qkv[7:157], [150]))
