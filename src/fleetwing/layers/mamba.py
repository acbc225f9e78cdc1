"""The Mamba-2 layer: a convolution and a state space model, with a fixed-size state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fleetwing.layers.batch import Batch
from fleetwing.layers.caches import cache_kind
from fleetwing.layers.linear import Linear
from fleetwing.layers.mesh import Indivisible, join_shards
from fleetwing.layers.mixer import Mixer, RecurrentSpec
from fleetwing.layers.sharded_linear import output_linear
from fleetwing.layers.short_conv import ConvStateSpec, RunsCache, conv_weights
from fleetwing.layers.weights import Weights
from fleetwing.ops.branches import gate_values
from fleetwing.ops.conv import causal_conv
from fleetwing.ops.heads import qk_mean_squares
from fleetwing.ops.mamba import ScanWeights, gated_rms_norm, selective_scan
from fleetwing.ops.norm import Norm


@dataclass(frozen=True)
class MambaSpec(RecurrentSpec):
    """The sizes of a Mamba-2 layer."""

    heads: int
    head_dim: int
    groups: int  # Of heads that share B and C.
    state_dim: int
    taps: int  # The convolution's kernel size. SiLU follows it.
    eps: float  # Of the gated norm, which takes each group alone.
    bias: bool = False  # In both projections.
    conv_bias: bool = True
    step_limits: tuple[float, float] = (0.0, math.inf)  # Time steps are clamped to this range.


@dataclass(frozen=True)
class MambaStateSpec:
    """A Mamba-2 layer's state, on one rank."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int

    @property
    def conv(self) -> ConvStateSpec:
        channels = self.heads * self.head_dim + 2 * self.groups * self.state_dim
        return ConvStateSpec(channels, self.taps)


@cache_kind(MambaStateSpec)
class MambaStateCache(RunsCache[MambaStateSpec, tuple[Tensor, Tensor]]):
    """The `matrices` of `selective_scan`, and the `windows` of `causal_conv`."""

    @staticmethod
    def shard(spec: MambaStateSpec, ranks: int) -> MambaStateSpec:
        """With fewer groups than ranks, each rank keeps a copy of one."""
        return replace(spec, heads=spec.heads // ranks, groups=max(spec.groups // ranks, 1))

    @property
    def slot_bytes(self) -> int:
        return sum(part.nbytes for part in self._empty(1, torch.device("meta")))

    def allocate(self, slots: int, device: torch.device) -> None:
        self.storage = self._empty(slots, device)

    def tensors(self) -> Sequence[Tensor]:
        return self.storage

    def _empty(self, slots: int, device: torch.device) -> tuple[Tensor, Tensor]:
        spec = self.spec
        matrices = slots, spec.heads, spec.head_dim, spec.state_dim
        return (
            torch.empty(matrices, dtype=torch.float32, device=device),
            torch.empty(slots, spec.taps - 1, spec.conv.channels, dtype=self.dtype, device=device),
        )


class Mamba(Mixer):
    """Mamba-2, with the tensor names that its checkpoints share."""

    host_ops = frozenset({"causal_conv", "selective_scan"})

    def __init__(self, weights: Weights, name: str, hidden: int, spec: MambaSpec) -> None:
        super().__init__()
        self.mesh = mesh = weights.mesh
        whole = MambaStateSpec(spec.heads, spec.head_dim, spec.groups, spec.state_dim, spec.taps)
        by_head = mesh.shard(0, spec.heads, "Mamba heads")
        by_value = mesh.shard(0, spec.heads, "Mamba heads", spec.head_dim)
        try:
            by_group = mesh.kv_shard(spec.groups, spec.state_dim)
        except Indivisible:
            raise Indivisible(f"{spec.groups:,} Mamba groups") from None
        by_channel = join_shards(by_value, by_group, by_group)
        values, inputs = spec.heads * spec.head_dim, f"{name}.in_proj"
        parts = {inputs: values + whole.conv.channels + spec.heads}
        shards = {inputs: join_shards(by_value, by_channel, by_head)}
        self.inputs = Linear(weights, hidden, parts, spec.bias, shards=shards)
        self.out = output_linear(weights, f"{name}.out_proj", values, hidden, spec.bias)

        self.state_specs = [own := MambaStateCache.shard(whole, mesh.size)]
        self.widths = [values // mesh.size, own.conv.channels, own.heads]
        self.conv = conv_weights(weights, f"{name}.conv1d", own.conv, spec.conv_bias, by_channel)
        log_rates, step_bias, skip = (
            weights.empty(own.heads, dtype=torch.float32) for _ in range(3)
        )
        for part, tensor in ("A_log", log_rates), ("dt_bias", step_bias), ("D", skip):
            weights.fill_from(f"{name}.{part}", tensor, by_head)
        self.scan = ScanWeights(log_rates, step_bias, skip, spec.step_limits)
        self.norm_weight, self.eps = weights.empty(self.widths[0]), spec.eps
        weights.fill_from(f"{name}.norm.weight", self.norm_weight, by_value)
        self.norm_groups = spec.groups

    def forward(self, x: Tensor, norm: Norm | None, batch: Batch, layer: int) -> Tensor:
        (matrices, windows), view = batch.states[layer]
        gate, y, steps = self.inputs(x, norm=norm).split(self.widths, dim=1)
        y = causal_conv(y, self.conv, windows, view, gated=False)
        y = selective_scan(y, steps, self.scan, matrices, view)
        if groups := self.norm_groups // self.mesh.size:
            return gated_rms_norm(y, gate, self.norm_weight, self.eps, groups)
        return self._norm_across_ranks(y, gate)

    def _norm_across_ranks(self, y: Tensor, gate: Tensor) -> Tensor:
        """`gated_rms_norm`, where adjacent ranks each hold a part of one group."""
        gated = gate_values(gate.float(), y.float(), "silu")
        sharers = self.mesh.size // self.norm_groups
        squares = gated.new_zeros(self.norm_groups, len(y), 1)
        # On a GPU, torch's mean would add in an order that depends on the count of tokens.
        width, group = gated.shape[1], self.mesh.rank // sharers
        left, right = qk_mean_squares(gated, half := width // 2, width - half).split(1, dim=1)
        squares[group] = (left * half + right * (width - half)) / (width * sharers)
        scale = torch.rsqrt(self.mesh.communicator.all_reduce(squares)[group] + self.eps)
        return (gated * scale * self.norm_weight).to(y.dtype)
