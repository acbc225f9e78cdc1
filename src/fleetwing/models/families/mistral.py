"""Mistral."""

from fleetwing.models.families.llama import llama, with_windows
from fleetwing.models.spec import DecoderSpec, HubConfig, family

DEFAULTS: HubConfig = {"max_position_embeddings": 131072, "sliding_window": 4096}


@family("mistral")
def mistral(config: HubConfig) -> DecoderSpec:
    heads = {"num_key_value_heads": min(8, config["num_attention_heads"])}
    config = DEFAULTS | heads | config | {"attention_bias": False, "mlp_bias": False}
    spec = llama(config)
    return with_windows(spec, config, [bool(config["sliding_window"])] * len(spec.layers))
