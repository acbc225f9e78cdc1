"""What a layer computes, as plain data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class NormSpec:
    eps: float
    offset: float = 0.0  # The scale is offset + weight.
    centred: bool = False  # LayerNorm, with a bias, in place of RMSNorm.
    sandwich: bool = False  # The outputs of attention and of the MLP are normalized too.


@dataclass(frozen=True)
class RopeSpec:
    dim: int
    theta: float
    kind: str = "default"
    scaling: dict[str, Any] = field(default_factory=dict, hash=False)  # Transformers' keys.


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    qkv_bias: bool = False
    out_bias: bool = False
    head_norm: NormSpec | None = None  # On each query and key head, before RoPE.
    window: int | None = None
    scale: float | None = None  # Default: head_dim ** -0.5.
    softcap: float = 0.0
    sinks: bool = False  # Each head has a learned score for attending to nothing.
    gated: bool = False  # Each query is followed by a gate, whose sigmoid scales the head's output.
    value_norm: bool = False  # Values are normalized as keys are, but without weights.
    keys_as_values: bool = False  # One projection makes both.
    kv_from: int | None = None  # The earlier layer whose keys and values it reads, having none.


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: str = "silu"
    bias: bool = False
    gated: bool = True


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    width: int
    renormalize: bool
    activation: str = "silu"
    shared: MlpSpec | None = None  # Runs on every token, behind a sigmoid gate.
    # The checkpoint's names for the block, and for an expert's gate, up and down projections.
    block: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    clamped: bool = False  # As in gpt-oss: biases throughout, and its clamped activation.
