"""An imaginary chip that multiplies tiles of 16 by 16, played by the host's processor.

Its weights are in a layout that no reference op can read, so a model runs only if every use of a
weight goes through the three ops here. All other ops are left to their references.
"""

from dataclasses import dataclass

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from fleetwing.ops.activation import gated
from fleetwing.ops.norm import Norm, rms_norm
from fleetwing.ops.quantized import Rows, dense
from fleetwing.platforms import Platform, Tuning

TILE = 16


@dataclass(frozen=True)
class Blocked:
    tiles: Tensor  # [..., inputs / TILE, outputs / TILE, TILE inputs, TILE outputs], zero-padded.
    shape: torch.Size  # [..., outputs, inputs]
    dtype: torch.dtype
    device: torch.device


def block(weight: Rows) -> Blocked:
    plain = dense(weight)  # This chip has no 8-bit formats.
    outputs, inputs = plain.shape[-2:]
    padded = F.pad(plain, (0, -inputs % TILE, 0, -outputs % TILE)).mT
    tiles = padded.unflatten(-1, (-1, TILE)).unflatten(-3, (-1, TILE)).transpose(-2, -3)
    copy = tiles.clone(memory_format=torch.contiguous_format)
    return Blocked(copy, plain.shape, plain.dtype, plain.device)


def _product(x: Tensor, tiles: Tensor, outputs: int) -> Tensor:
    strips = F.pad(x, (0, -x.shape[1] % TILE)).float().unflatten(1, (-1, TILE))
    y = torch.einsum("tai,abio->tbo", strips, tiles.float())
    return y.flatten(1)[:, :outputs]


def linear(
    x: Tensor,
    weight: Blocked,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gate: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    y = _product(x if norm is None else rms_norm(x, norm), weight.tiles, weight.shape[0])
    y = y if bias is None else y + bias
    y = y if gate is None else gated(y, gate)
    y = y if residual is None else y + residual
    return y.to(x.dtype).contiguous() if out is None else out.copy_(y)


def embed(ids: Tensor, weight: Blocked) -> Tensor:
    """Under tensor parallelism, `weight` is this rank's shard and `ids` index that."""
    strips = weight.tiles[:, ids // TILE, :, ids % TILE]  # [tokens, inputs / TILE, TILE]
    return strips.flatten(1)[:, : weight.shape[1]].contiguous()


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Blocked,
    down: Blocked,
    activation: str,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    total = torch.zeros(x.shape) if residual is None else residual.to(torch.float32, copy=True)
    normed = x if norm is None else rms_norm(x, norm)
    for expert in ids.unique().tolist():
        tokens, choice = torch.where(ids == expert)
        inner = gated(_product(normed[tokens], gate_up.tiles[expert], gate_up.shape[1]), activation)
        y = _product(inner, down.tiles[expert], down.shape[1])
        total.index_add_(0, tokens, y * weights[tokens, choice, None])
    return total.to(x.dtype)


class BlockedPlatform(Platform):
    name = "blocked"
    tuning = Tuning(max_num_seqs=32, step_tokens=256, page_size=16)
    collective_backend = "gloo"
    ops = {"linear": linear, "embed": embed, "experts": experts}

    def __init__(self, device: str) -> None:
        """`device` is "blocked", or "blocked:N" for a machine's Nth rank."""
        self.device = torch.device("cpu")

    def describe(self) -> str:
        return "an example chip"

    def memory(self) -> tuple[int, int]:
        host = psutil.virtual_memory()
        return host.available, host.total

    def pack(self, weight: Rows) -> Blocked:
        return block(weight)

    def pack_embedding(self, table: Rows) -> Blocked:
        return block(table)
