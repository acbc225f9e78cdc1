"""Triton kernels for the ops. Each entry point takes a `DeviceInfo`, then its op's arguments.

An op's reference in ops/ defines its shapes and result. device_info.py gives the rules of launching
that every kernel follows. Files named *_hopper.py are written in Gluon, Triton's lower-level
dialect, which has no interpreter.
"""

from functools import partial

from fleetwing.kernels.cuda import (
    activation,
    drafts,
    encoder,
    heads,
    images,
    logits,
    norm,
    pointwise,
    residual,
    rope,
    sampling,
    table,
)
from fleetwing.kernels.cuda.attention.dispatch import attend, attend_gated, attend_or_sink
from fleetwing.kernels.cuda.attention.drafts import attention_corrections, shares_draft_keys
from fleetwing.kernels.cuda.attention.plan import plan_attention
from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.kernels.cuda.gdn.dispatch import gated_delta
from fleetwing.kernels.cuda.gdn.plan import find_state_sources, plan_recurrence, plan_runs
from fleetwing.kernels.cuda.gemm.linear import linear
from fleetwing.kernels.cuda.gemm.lora import add_lora, own_logits
from fleetwing.kernels.cuda.latent.dispatch import attend_latent, latent_corrections, plan_latent
from fleetwing.kernels.cuda.latent.indexer import pick_keys
from fleetwing.kernels.cuda.mamba.conv import causal_conv
from fleetwing.kernels.cuda.mamba.dispatch import selective_scan
from fleetwing.kernels.cuda.mamba.norm import gated_rms_norm
from fleetwing.kernels.cuda.moe.dispatch import (
    clamped_experts,
    experts,
    input_weighted_experts,
    local_experts,
    squared_relu_experts,
)
from fleetwing.kernels.cuda.moe.grouped_routing import route_grouped
from fleetwing.kernels.cuda.moe.routing import add_gated, route, route_and_weigh
from fleetwing.kernels.cuda.qkv_attention import attend_qkv
from fleetwing.ops.op import Kernels

OP_KERNELS = (
    activation.gated,
    activation.squared_relu,
    attend,
    attend_gated,
    attend_or_sink,
    attend_qkv,
    plan_attention,
    attention_corrections,
    shares_draft_keys,
    drafts.apply_corrections,
    drafts.count_accepted,
    residual.add_normed,
    residual.gate_values,
    gated_delta,
    plan_recurrence,
    causal_conv,
    selective_scan,
    gated_rms_norm,
    plan_runs,
    find_state_sources,
    clamped_experts,
    experts,
    input_weighted_experts,
    local_experts,
    squared_relu_experts,
    heads.norm_across_heads,
    heads.qk_mean_squares,
    heads.tune_temperature,
    encoder.add_layer_norm,
    encoder.attend_texts,
    encoder.pool_tokens,
    encoder.rotate_qk,
    images.shifted,
    attend_latent,
    pick_keys,
    plan_latent,
    latent_corrections,
    linear,
    logits.apply_masks,
    logits.log_softmax,
    logits.logprobs,
    add_lora,
    own_logits,
    norm.rms_norm,
    pointwise.cap_logits,
    pointwise.scaled,
    rope.prepare_heads,
    rope.prepare_heads_calibrated,
    rope.rope_and_store,
    rope.store_kv,
    add_gated,
    route,
    route_and_weigh,
    route_grouped,
    sampling.sample,
    table.embed,
    table.lookup,
    table.scatter,
    table.take_rows,
)


def bind_kernels(gpu: DeviceInfo) -> Kernels:
    """Map each op's name to its kernel, with `gpu` bound as the first argument."""
    return {kernel.__name__: partial(kernel, gpu) for kernel in OP_KERNELS}
