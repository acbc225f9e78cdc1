"""Tiny checkpoints of the families that mix kinds of layers, and of their prediction heads."""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests import tiny

IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = IDS | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "sliding_window": 9,
    "global_head_dim": 32,
}
PER_LAYER = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": tiny.VOCAB}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SIDE_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0,
}
MODELS = {
    "qwen3_5": ("qwen3_5_text", DELTA | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | EXPERTS),
    "qwen3_next": ("qwen3_next", DELTA | EXPERTS | {"mlp_only_layers": [1]}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9}),
    "gemma4_small": (
        "gemma4_text",
        GEMMA4 | PER_LAYER | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4 | KEYS_AS_VALUES | SIDE_EXPERTS | {"final_logit_softcapping": 3.0},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES | {"attention_bias": True}),
}


def edit(folder, change):
    """Let `change` return the checkpoint's new tensors."""
    path = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})


def build(folder, name, **changes):
    """As `tiny.build`, with layer scalars and sinks that matter too."""
    model_type, config = MODELS[name]
    tiny.build(folder, model_type, **config | changes)

    def disturb(tensors):
        for key, tensor in tensors.items():
            if key.endswith("layer_scalar"):
                tensor.uniform_(0.5, 1.5)
            elif key.endswith("sinks"):
                tensor.normal_(1, 2)
        return tensors

    edit(folder, disturb)
    return tiny.Oracle(folder)


class Head(nn.Module):
    """A prediction head for a Qwen3.5 or Qwen3-Next model, made of Transformers' modules."""

    @torch.no_grad()
    def __init__(self, target):
        super().__init__()
        config = copy.deepcopy(target.config)
        config.layer_types = [FULL] * config.num_hidden_layers
        hidden, norm = config.hidden_size, type(target.model.norm)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            norm(hidden, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        self.layers = nn.ModuleList([type(target.model.layers[0])(config, 0)])
        self.others = target.model.embed_tokens, target.model.rotary_emb, target.lm_head
        self.axes = () if config.model_type == "qwen3_next" else (3,)
        for tensor in self.parameters():
            tensor.normal_(std=1.5 * tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.3)

    @torch.no_grad()
    def forward(self, following, previous):
        """From the token after each position and its hidden state: the next state, and logits."""
        embed, rotary, lm_head = self.others
        count = len(following)
        embedded = self.pre_fc_norm_embedding(embed(torch.tensor(following)))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(previous)], -1))[None]
        angles = rotary(x, torch.arange(count).expand(*self.axes, 1, count))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        hidden = self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))[0]
        return hidden, lm_head(hidden)


def build_with_head(folder, name="qwen3_5", **changes):
    """A checkpoint with `mtp` tensors. The oracle's `head` computes with them."""
    oracle = build(folder, name, **changes)
    oracle.head = Head(oracle.model)
    edit(folder, lambda tensors: tensors | oracle.head.state_dict(prefix="mtp."))
    return oracle
