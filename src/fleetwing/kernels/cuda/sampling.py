"""Drawing tokens without sorting the vocabulary.

Many programs find the winner of the Gumbel race among all tokens. If top-k, top-p or min-p rules
it out, the race is run again, with the same noise, among likelier tokens only. That set still holds
every allowed token, so the first winner that is allowed is the winner among the allowed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.core import step
from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two, wait_for_inputs
from fleetwing.ops import sampling

CHUNK = tl.constexpr(4096)
FAULT, SETTINGS = tl.constexpr(step.FAULT), tl.constexpr(sampling.SETTINGS)
TEMPERATURE, TOP_P = tl.constexpr(sampling.TEMPERATURE), tl.constexpr(sampling.TOP_P)
MIN_P, TOP_K = tl.constexpr(sampling.MIN_P), tl.constexpr(sampling.TOP_K)
SEED_LOW, SEED_HIGH = tl.constexpr(sampling.SEED_LOW), tl.constexpr(sampling.SEED_HIGH)
INF = tl.constexpr(float("inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _gumbel(setting: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    place = _mix(position.to(tl.uint32) + 0x9E3779B9)
    first = _mix(place ^ tl.load(setting + SEED_LOW).to(tl.uint32))
    second = _mix(_mix(first + tl.load(setting + SEED_HIGH).to(tl.uint32)) + place)
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Where 1 - u would round, the series of -log(1 - u) is exact enough.
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))


@triton.jit
def _real(setting: tl.tensor) -> tl.tensor:
    return tl.load(setting).to(tl.float32, bitcast=True)


@triton.jit
def _first_best(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 0x7FFFFFFF))


@triton.jit
def _race_chunks(
    logits: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    found: tl.tensor,
    VOCAB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each chunk: its best logit, its mass and winning score relative to that, the winner."""
    entry, chunk = tl.program_id(1).to(tl.int64), tl.program_id(0)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    wait_for_inputs(PDL)
    x = tl.load(logits + entry * VOCAB + ids, ids < VOCAB, -INF)
    setting = settings + tl.load(rows + entry) * SETTINGS
    temperature = _real(setting + TEMPERATURE)
    x = tl.where(x == x, x, INF)
    best, winner = _first_best(x, ids)
    mass, score = 0.0, 0.0
    if (temperature > 0) & (tl.abs(best) < INF):
        scaled = (x - best) / temperature
        mass = tl.sum(tl.exp(scaled))
        score, winner = _first_best(scaled + _gumbel(setting, tl.load(positions + entry), ids), ids)
    result = found + (entry * tl.num_programs(0) + chunk) * 4
    tl.store(result, best)
    tl.store(result + 1, mass)
    tl.store(result + 2, score)
    tl.store(result + 3, winner.to(tl.float32, bitcast=True))


@triton.jit
def _kth_best(
    row: tl.tensor, best: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Bisect, moving each bound on to the nearest logit."""
    low, high, reach = tl.full((), -INF, tl.float32), best, 4.0
    while low < high:
        pivot = tl.where(low == -INF, high - reach, 0.5 * low + 0.5 * high)
        pivot, reach = tl.where(pivot > low, pivot, high), 2 * reach
        count = tl.zeros((BLOCK,), tl.int32)
        above, below = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
        for first in range(0, VOCAB, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            x = tl.load(row + ids, ids < VOCAB, -INF)
            count += (x >= pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= pivot, x, INF))
            below = tl.maximum(below, tl.where(x >= pivot, -INF, x))
        total = tl.sum(count)
        low = tl.where(total >= k, tl.min(above), low)
        high = tl.where(total == k, low, tl.where(total > k, high, tl.max(below)))
    return low


@triton.jit
def _mass(
    row: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    INCLUSIVE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < VOCAB, -INF)
        counted = x >= floor if INCLUSIVE else x > floor
        mass += tl.where(counted, tl.exp((x - best) * (1 / temperature)), 0.0)
    return tl.sum(mass)


@triton.jit
def _race_again(
    row: tl.tensor,
    floor: tl.tensor,
    loser: tl.tensor,
    best: tl.tensor,
    setting: tl.tensor,
    position: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    scores, winners = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
    temperature = _real(setting + TEMPERATURE)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < VOCAB, -INF)
        score = (x - best) * (1 / temperature) + _gumbel(setting, position, ids)
        better = (x >= floor) & (x > loser) & (score > scores)
        scores, winners = tl.where(better, score, scores), tl.where(better, ids, winners)
    return _first_best(scores, winners)[1]


@triton.jit
def _settle(
    logits: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    found: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    table_width: int,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    entry, c = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_CHUNKS)
    request, position = tl.load(rows + entry), tl.load(positions + entry)
    setting, row = settings + request * SETTINGS, logits + entry * VOCAB
    temperature, top_p = _real(setting + TEMPERATURE), _real(setting + TOP_P)
    min_p, top_k = _real(setting + MIN_P), tl.load(setting + TOP_K)
    wait_for_inputs(PDL)
    results = found + (entry * CHUNKS + c) * 4
    bests = tl.load(results, c < CHUNKS, -INF)
    winners = tl.load(results + 3, c < CHUNKS, 0.0).to(tl.int32, bitcast=True)
    best, token = _first_best(bests, winners)
    if tl.abs(best) == INF:
        token = tl.full((), FAULT, tl.int32)
    elif temperature > 0:
        lead = (bests - best) / temperature
        token = _first_best(lead + tl.load(results + 2, c < CHUNKS, 0.0), winners)[1]
        mass = tl.sum(tl.exp(lead) * tl.load(results + 1, c < CHUNKS, 0.0))
        floor = tl.full((), -INF, tl.float32)
        if top_k > 0:
            floor = _kth_best(row, best, top_k, VOCAB, BLOCK)
            if top_p < 1:
                mass = _mass(row, floor, best, temperature, True, VOCAB, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, best + temperature * tl.log(min_p))
        unsure = tl.load(row + token) < best
        while unsure:
            logit = tl.load(row + token)
            allowed = logit >= floor
            if allowed & (top_p < 1):
                allowed = _mass(row, logit, best, temperature, False, VOCAB, BLOCK) < top_p * mass
            if not allowed:
                token = _race_again(
                    row, tl.minimum(floor, best), logit, best, setting, position, VOCAB, BLOCK
                )
            unsure = (not allowed) & (tl.load(row + token) < best)
    tl.store(out + entry, token)
    tl.store(tokens + request.to(tl.int64) * table_width + position, tl.maximum(token, 0))


def sample(
    card: Card,
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    settings: Tensor,
    tokens: Tensor,
    out: Tensor,
) -> None:
    count, vocab = logits.shape
    chunks = ceil_div(vocab, CHUNK.value)
    found = logits.new_empty(count, chunks, 4, dtype=torch.float32)
    common = (logits, rows, positions, settings, found)
    card.launch(_race_chunks, (chunks, count), *common, vocab, num_warps=8)
    sizes = (vocab, chunks, power_of_two(chunks), min(power_of_two(vocab), 8192))
    card.launch(_settle, (count,), *common, tokens, out, tokens.stride(0), *sizes, num_warps=16)
