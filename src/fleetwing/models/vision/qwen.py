"""The tower of Qwen3.5, whose images vary in size and have positions on three axes."""

from functools import partial

import numpy as np

from fleetwing.core.errors import ModelError
from fleetwing.models.spec import DecoderSpec, HubConfig
from fleetwing.models.vision.spec import (
    Arrays,
    Pixels,
    Shapes,
    VisionSpec,
    biased,
    require,
    tower_config,
    tower_settings,
)

DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
SECTIONS = (11, 11, 10)
MOST_PIXELS = 28 * 28 * 1280  # Unless the processor's settings say otherwise.


def qwen3_5(config: HubConfig, text: DecoderSpec, processor: HubConfig) -> VisionSpec:
    tower = tower_settings(config, DEFAULTS)
    hidden, width = tower["hidden_size"], tower["intermediate_size"]
    merge, side = tower["spatial_merge_size"], tower["patch_size"]
    require(hidden % (4 * tower["num_heads"]) == 0, "its heads' size must be a multiple of 4")
    require(tower["out_hidden_size"] == text.hidden_size, "out_hidden_size is not the model's")
    patch = (tower["in_channels"], tower["temporal_patch_size"], side, side)
    pixels = processor.get("max_pixels") or (processor.get("size") or {}).get("longest_edge")

    def activations(tokens: int, itemsize: int) -> int:
        """The pixels, and the greater of an MLP and of RoPE, which works in float32."""
        mlp, rope = (2 * width + 4 * hidden) * itemsize, hidden * (8 * itemsize + 32)
        return tokens * merge**2 * (int(np.prod(patch)) * itemsize + max(mlp, rope))

    return VisionSpec(
        tower_config(config, text.hidden_size),
        {f"model.visual.{name}": shape for name, shape in _shapes(tower, patch).items()},
        partial(_split, merge),
        (pixels or MOST_PIXELS) // (merge * side) ** 2,
        activations,
        saved_as={"visual.": "model.visual."},
        sections=_sections(config.get("text_config") or {}),
    )


def _shapes(tower: HubConfig, patch: tuple[int, ...]) -> Shapes:
    hidden, width = tower["hidden_size"], tower["intermediate_size"]
    merged = hidden * tower["spatial_merge_size"] ** 2
    layers = {"patch_embed.proj": (hidden, *patch), "merger.norm": (hidden,)}
    layers["merger.linear_fc1"] = (merged, merged)
    layers["merger.linear_fc2"] = (tower["out_hidden_size"], merged)
    for block in (f"blocks.{i}" for i in range(tower["depth"])):
        layers[f"{block}.norm1"] = layers[f"{block}.norm2"] = (hidden,)
        layers[f"{block}.attn.qkv"] = (3 * hidden, hidden)
        layers[f"{block}.attn.proj"] = (hidden, hidden)
        layers[f"{block}.mlp.linear_fc1"] = (width, hidden)
        layers[f"{block}.mlp.linear_fc2"] = (hidden, width)
    shapes: Shapes = {"pos_embed.weight": (tower["num_position_embeddings"], hidden)}
    for name, shape in layers.items():
        shapes |= biased(name, *shape)
    return shapes


def _sections(text: HubConfig) -> tuple[int, ...]:
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    sections = tuple(rope.get("mrope_section", SECTIONS))
    if len(sections) != 3 or not all(isinstance(count, int) and count >= 0 for count in sections):
        raise ModelError(f"mrope_section is {list(sections)}, but must be three counts.")
    return sections


def _split(merge: int, arrays: Arrays) -> list[Pixels]:
    grids, patches = arrays["image_grid_thw"], arrays["pixel_values"]
    images = []
    for grid, own in zip(grids, np.split(patches, grids.prod(1).cumsum()[:-1]), strict=True):
        frames, height, width = grid.tolist()
        if len(own) != frames * height * width or height % merge or width % merge:
            raise ValueError(f"{len(own):,} patches do not make a grid of {grid.tolist()}")
        inputs = {"pixel_values": own, "image_grid_thw": grid[None]}
        tokens = (frames, height // merge, width // merge)
        images.append(Pixels(inputs, len(own) // merge**2, tokens))
    return images
