"""The gated delta-rule layer, which keeps a state of one size in place of keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fleetwing.core.cache import StateSpec
from fleetwing.layers.batch import Batch
from fleetwing.layers.linear import Linear
from fleetwing.layers.mesh import Mesh, Shard, Span
from fleetwing.layers.quant.at_load import Precision
from fleetwing.layers.quant.kept import common_coding
from fleetwing.layers.sharded_linear import output_linear
from fleetwing.layers.weights import Weights
from fleetwing.ops.delta import DeltaWeights, gated_delta
from fleetwing.ops.norm import Norm


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int
    value_heads: int  # A multiple of the key heads.
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution, which SiLU follows.
    eps: float  # Of the gated norm on each head's output.


class Delta(nn.Module):
    """The caller applies `out`, as for `Attention`. Tensors have the names of Qwen3.5."""

    def __init__(self, weights: Weights, name: str, hidden: int, spec: DeltaSpec) -> None:
        super().__init__()
        mesh, values = weights.mesh, spec.value_heads * spec.value_dim
        channels = 2 * spec.key_heads * spec.key_dim + values
        by_channel = _channel_shard(mesh, spec)
        by_value = mesh.shard(0, spec.value_heads, "linear value heads", spec.value_dim)
        by_head = mesh.shard(0, spec.value_heads, "linear value heads")
        qkv, z, b, a = (f"{name}.in_proj_{part}" for part in ("qkv", "z", "b", "a"))
        shards = {qkv: by_channel, z: by_value, b: by_head, a: by_head}
        wide, narrow = {qkv: channels, z: values}, {b: spec.value_heads, a: spec.value_heads}
        apart = _gates_apart(weights, [*wide, *narrow], hidden)
        self.inputs = Linear(weights, hidden, wide if apart else wide | narrow, shards=shards)
        self.gates = apart and Linear(weights, hidden, narrow, precision=apart, shards=shards)
        self.out = output_linear(weights, f"{name}.out_proj", values, hidden, bias=False)

        key_heads, heads = spec.key_heads // mesh.size, spec.value_heads // mesh.size
        conv = weights.empty(spec.taps, channels // mesh.size)
        weights.fill_from(f"{name}.conv1d.weight", conv.T[:, None], by_channel)
        log_rates, step_bias = (weights.empty(heads, dtype=torch.float32) for _ in range(2))
        weights.fill_from(f"{name}.A_log", log_rates, by_head)
        weights.fill_from(f"{name}.dt_bias", step_bias, by_head)
        norm = weights.tensor(f"{name}.norm.weight", spec.value_dim)
        self.rule = DeltaWeights(conv, log_rates, step_bias, norm, spec.eps)
        dtype = str(weights.dtype).removeprefix("torch.")
        self.state_spec = StateSpec(
            key_heads, heads, spec.key_dim, spec.value_dim, spec.taps, dtype
        )

    def forward(self, x: Tensor, norm: Norm | None, batch: Batch, layer: int) -> Tensor:
        """`layer` counts among the recurrent ones."""
        y, count = self.inputs(x, norm=norm), 2 * self.state_spec.value_heads
        y, gates = (y, self.gates(x, norm=norm)) if self.gates else (y[:, :-count], y[:, -count:])
        return gated_delta(y, gates, self.rule, *batch.states[layer])


def _gates_apart(weights: Weights, parts: list[str], hidden: int) -> Precision | None:
    """The precision of the two gates' projections, if they cannot be stacked with the others."""
    method, names = weights.quantization, [f"{part}.weight" for part in parts]
    if isinstance(method, str):
        return "exact"  # They are tiny, and an error in a decay compounds from token to token.
    if method and any(map(method, names)) and not common_coding(method, names, hidden):
        return "any"
    return None


def _channel_shard(mesh: Mesh, spec: DeltaSpec) -> Shard | None:
    """This rank's queries, keys and values."""
    keys = mesh.shard(0, spec.key_heads, "linear key heads", spec.key_dim)
    values = mesh.shard(0, spec.value_heads, "linear value heads", spec.value_dim)
    if keys is None or values is None:
        return None
    spans = [
        Span(part * keys.size + start, part * keys.size + stop, room)
        for part, shard in enumerate((keys, keys, values))
        for start, stop, room in shard.spans
    ]
    return Shard(0, 2 * keys.size + values.size, tuple(spans))
