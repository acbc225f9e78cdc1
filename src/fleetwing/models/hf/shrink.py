"""A config with the same layers, narrow enough to run at once, and short enough to reach.

Windows, chunks and caps all become so small that a few dozen tokens cross them.
"""

import re
from typing import Any

from fleetwing.models.hf.skeleton import SENSES, HfConfig

VOCABULARY, HEADS, SPAN = 256, 4, 8
TRAINED = "original_max_position_embeddings"
WIDTH = ("hidden_size", "n_embd", "d_model")
QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads", "attention_heads", "num_heads")
# The most that a field may hold, by its name. The first match decides.
LIMITS = {
    r"^vocab_size": VOCABULARY,
    r"intermediate_size|ffn_dim$|ffn_hidden_size$|^(n_inner|dff|d_ff)$": 48,
    r"lora_rank$|^hidden_size_per_layer_input$": 32,
    r"^(num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|n_group)$": 2,
    r"^topk_group$": 1,
    r"^(num|num_local|n_routed|moe_num|zero)_experts?(_num)?$": 8,
    r"window(_size)?$|chunk_size$|^(index_topk|floor_scale|local_attention)$": SPAN,
    r"softcap(ping)?$|_cap$|^clip_|_limit$": 2.0,
}


def shrink(config: HfConfig) -> HfConfig:
    values = config.to_dict()
    for name in config.sub_configs:
        for added in ("_name_or_path", "output_attentions"):  # Some sections refuse their own.
            (values.get(name) or {}).pop(added, None)
    text = config.get_text_config()
    section = next((n for n in config.sub_configs if getattr(config, n, None) is text), None)
    if section is None:
        return type(config).from_dict(_shrink_text(values))
    narrow = _shrink_text(values[section])
    limited = {k: _limit(k, v) for k, v in values.items() if not isinstance(v, dict)}
    return type(config).from_dict(values | limited | {section: narrow})


def _shrink_text(values: dict[str, Any]) -> dict[str, Any]:
    new = _limit("", values)
    width = next((name for name in WIDTH if values.get(name)), None)
    heads = next((values[name] for name in QUERY_HEADS if isinstance(values.get(name), int)), 0)
    if width is None or heads <= HEADS:
        return new
    divided = values.get("head_dim") in (None, values[width] // heads) and not values.get(
        "kv_lora_rank"
    )
    new[width] = values[width] // heads * HEADS if divided else min(values[width], 128)
    new |= {k: new[width] for k in ("word_embed_proj_dim",) if values.get(k) == values[width]}
    return _fewer_heads("", new, heads)


def _fewer_heads(name: str, value: Any, heads: int) -> Any:
    """Multi-head, grouped and multi-query attention each stay what they are."""
    if isinstance(value, dict) and not SENSES.search(name):
        return {key: _fewer_heads(str(key), item, heads) for key, item in value.items()}
    if isinstance(value, list):
        return [_fewer_heads(name, item, heads) for item in value]
    if type(value) is int and re.search(r"(key_value|kv|kv_n)_heads$", name):
        return HEADS if value == heads else min(value, HEADS // 2)
    if type(value) is int and (name in QUERY_HEADS or "attention_heads" in name):
        return HEADS
    return value


def _limit(name: str, value: Any) -> Any:
    if isinstance(value, dict) and not SENSES.search(name):
        new = {key: _limit(str(key), item) for key, item in value.items()}
        # Some models scale their queries past this length. Longrope's context ends there.
        if new.get("rope_type", "longrope") != "longrope" and new.get(TRAINED):
            new[TRAINED] = SPAN
        return new
    if isinstance(value, list):
        return [_limit(name, item) for item in value]
    if type(value) not in (int, float):
        return value
    if re.fullmatch(r"(pad|bos|eos)_token_id", name):
        return value if value < VOCABULARY else 0
    most = next((most for pattern, most in LIMITS.items() if re.search(pattern, name)), value)
    return type(value)(min(value, most))
