"""Random weights, for measuring speed without a checkpoint."""

import torch

from fleetwing.layers.weights import Weights

STD = 0.02
# With every matrix at STD, attention's averages drown the embedding within a few layers. All tokens
# of a request then pick the same experts, which flatters a benchmark. Trained models don't do that.
ROUTED_EMBEDDING_STD = 4.0


def fill_dummy(weights: Weights, seed: int) -> None:
    generator = torch.Generator(weights.device).manual_seed(seed)
    routed = any(".experts." in name for name in weights.targets)
    for name, target in weights.targets.items():
        tensor = torch.empty(target.shape, dtype=weights.dtype, device=weights.device)
        if len(target.shape) == 1:
            tensor.fill_(0 if name.endswith("bias") else 1)
        else:
            std = ROUTED_EMBEDDING_STD if routed and "embed_tokens" in name else STD
            tensor.normal_(std=std, generator=generator)
        target.put(tensor)
