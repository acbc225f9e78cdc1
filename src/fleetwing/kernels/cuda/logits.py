"""Kernels on logits: token bitmasks for structured output, and logprobs."""

import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, wait_for_inputs
from fleetwing.ops.logits import ordered_logprobs
from fleetwing.ops.op import REFERENCES

BLOCK = tl.constexpr(4096)


@triton.jit
def _apply_masks(
    logits: tl.tensor, index: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Set masked tokens to -inf, in place, in BLOCK columns of row `index[entry]` of `logits`.

    `masks` is [entries, ceil(VOCAB / 32)] in int32. A set bit allows its token.
    """
    entry, ids = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    words = tl.load(masks + entry * ((VOCAB + 31) // 32) + ids // 32, ids < VOCAB, -1)
    row = logits + tl.load(index + entry).to(tl.int64) * VOCAB
    x = tl.load(row + ids, ids < VOCAB)
    tl.store(row + ids, tl.where((words >> (ids % 32)) & 1 == 1, x, float("-inf")), ids < VOCAB)


@triton.jit
def _log_softmax(logits: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, PDL: tl.constexpr) -> None:
    """One row. The order of torch's own sum depends on how the row is aligned in its batch."""
    row, i = tl.program_id(0).to(tl.int64) * VOCAB, tl.arange(0, 2 * BLOCK)
    wait_for_inputs(PDL)
    bests = tl.full(i.shape, float("-inf"), tl.float32)
    for first in range(0, VOCAB, 2 * BLOCK):
        x = tl.load(logits + row + first + i, first + i < VOCAB, float("-inf"))
        bests = tl.maximum(bests, x)
    best, masses = tl.max(bests), tl.zeros(i.shape, tl.float32)
    for first in range(0, VOCAB, 2 * BLOCK):
        x = tl.load(logits + row + first + i, first + i < VOCAB, float("-inf"))
        masses += tl.exp(x - best)
    log_mass = tl.log(tl.sum(masses))
    for first in range(0, VOCAB, 2 * BLOCK):
        x = tl.load(logits + row + first + i, first + i < VOCAB)
        tl.store(out + row + first + i, x - best - log_mass, first + i < VOCAB)


def log_softmax(gpu: DeviceInfo, logits: Tensor) -> Tensor:
    (count, vocab), out = logits.shape, logits.new_empty(logits.shape)
    gpu.launch(_log_softmax, (count,), logits.contiguous(), out, vocab, num_warps=16)
    return out


def logprobs(
    gpu: DeviceInfo, logits: Tensor, token_ids: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    return (ordered_logprobs if gpu.invariant else REFERENCES["logprobs"])(logits, token_ids, count)


def apply_masks(gpu: DeviceInfo, logits: Tensor, index: Tensor, masks: Tensor) -> None:
    vocab = logits.shape[1]
    gpu.launch(
        _apply_masks, (ceil_div(vocab, BLOCK.value), len(index)), logits, index, masks, vocab
    )
