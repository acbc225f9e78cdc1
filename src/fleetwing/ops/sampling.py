"""Drawing tokens: Gumbel-max, with noise that depends on seed, position and token alone."""

import torch
from torch import Tensor

from fleetwing.core.step import FAULT
from fleetwing.ops.op import op

# The columns of a row's settings, which are int32. The first three hold a float32's bits.
TEMPERATURE, TOP_P, MIN_P, TOP_K, SEED_LOW, SEED_HIGH = range(6)
SETTINGS = 6
_MASK = 0xFFFFFFFF


@op
def sample(
    logits: Tensor, rows: Tensor, positions: Tensor, settings: Tensor, tokens: Tensor, out: Tensor
) -> None:
    """Draw from each row of float32 `logits`, into out[i] and tokens[rows[i], positions[i]].

    A temperature of 0 takes the first best token. Top-k, top-p and min-p then apply in this order,
    and each keeps ties. A row that allows no draw gets FAULT in `out`, and 0 in `tokens`.
    """
    best, drawn = logits.max(-1)
    chosen = settings[rows].cpu()
    floats = chosen.view(torch.float32)
    for i in floats[:, TEMPERATURE].nonzero().flatten().tolist():
        temperature, top_p, min_p = floats[i, :TOP_K].tolist()
        top_k, low, high = chosen[i, TOP_K:].tolist()
        scaled = (logits[i] - best[i]) / temperature
        allowed = _allowed(scaled, top_k, top_p, min_p).nonzero().flatten()
        if len(allowed):
            noise = gumbel(low & _MASK, high & _MASK, int(positions[i]), allowed)
            drawn[i] = allowed[(scaled[allowed] + noise).argmax()]
    out.copy_(torch.where(best.isfinite(), drawn, FAULT))
    tokens[rows, positions] = out.clamp(min=0)


def _allowed(scaled: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    allowed = scaled.exp() >= min_p
    if top_k:
        allowed &= scaled >= scaled.topk(top_k).values[-1]
    if top_p < 1:
        ordered = scaled.sort(descending=True).values
        if top_k:
            ordered = ordered[ordered >= ordered[top_k - 1]]
        mass = ordered.double().exp().cumsum(0)
        if len(mass):
            allowed &= scaled >= ordered[(mass < top_p * mass[-1]).sum()]
    return allowed


def gumbel(seed_low: int, seed_high: int, position: int, token_ids: Tensor) -> Tensor:
    step = _mix(torch.tensor(position + 0x9E3779B9 & _MASK))
    first = _mix(step ^ seed_low)
    second = _mix(_mix(first + seed_high & _MASK) + step & _MASK)
    bits = _mix(_mix(token_ids ^ int(first)) + int(second) & _MASK)
    # Small values make the large noise that decides a draw, and floats are densest near 0.
    uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -(-torch.log1p(-uniform)).log()


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32 bits, with the constants of Chris Wellons's `lowbias32`."""
    x = (x ^ x >> 16) * 0x7FEB352D & _MASK
    x = (x ^ x >> 15) * 0x846CA68B & _MASK
    return x ^ x >> 16
