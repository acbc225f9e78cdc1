"""Mixtral."""

from dataclasses import replace

from fleetwing.layers.spec import ExpertsSpec
from fleetwing.models.families.llama import activation, llama, with_attention
from fleetwing.models.spec import DecoderSpec, HubConfig, family

DEFAULTS: HubConfig = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}


@family("mixtral")
def mixtral(config: HubConfig) -> DecoderSpec:
    config = DEFAULTS | config | {"attention_bias": False}
    spec = with_attention(llama(config), window=config.get("sliding_window"))
    experts = ExpertsSpec(
        count=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        renormalize=True,
        activation=activation(config),
        block="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    return replace(spec, layers=tuple(replace(layer, mlp=experts) for layer in spec.layers))
