"""Attention under any mask, for one whole sequence that is not in the KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fleetwing.ops.op import op


@op
def attend_masked(q: Tensor, kv: Tensor, visible: Tensor, scale: float, softcap: float) -> Tensor:
    """[tokens, heads, head_dim] -> the same. `kv` is [tokens, kv_heads, 2, head_dim]."""
    k, v = kv.repeat_interleave(q.shape[1] // kv.shape[1], dim=1).permute(2, 1, 0, 3)
    q = q.transpose(0, 1)
    if softcap:
        scores = softcap * torch.tanh(q.float() @ k.float().mT * (scale / softcap))
        out = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
    else:
        out = F.scaled_dot_product_attention(q[None], k[None], v[None], visible, scale=scale)[0]
    return out.transpose(0, 1).contiguous()
