"""Checks a shrunken copy of a model, converted, against the same copy untouched."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fleetwing.core.errors import FleetwingError
from fleetwing.layers.mesh import ALONE, Mesh
from fleetwing.layers.weights import Weights
from fleetwing.models.hf.convert import Conversion
from fleetwing.models.hf.converted import Converted
from fleetwing.models.hf.passes import Unconvertible
from fleetwing.models.hf.rehearsal import Rehearsal
from fleetwing.models.hf.shrink import shrink
from fleetwing.models.hf.skeleton import (
    HfConfig,
    HfModel,
    allocate,
    build,
    set_attention,
    text_configs,
    text_modules,
)
from fleetwing.models.hf.stages import no_stages
from fleetwing.models.hf.study import Recipe, study

CPU = torch.device("cpu")
TOLERANCE = 1e-3  # Of the logits' standard deviation. Rounding comes to about 1e-5.
MAX_PARAMETERS = 500_000_000
LENGTHS, SHARED = (27, 13, 24), 14  # The last prompt begins like the first.
# Each step's (prompt, from, to): packed, cut in chunks, resumed from a cache, and decoded.
STEPS = (
    ((0, 0, 15), (1, 0, 3)),
    ((1, 3, 12), (0, 15, 26), (2, SHARED, 23)),
    ((2, 23, 24), (0, 26, 27), (1, 12, 13)),
)


def find_recipe(kind: type, config: HfConfig, mesh: Mesh = ALONE) -> Recipe:
    """The replacements under which the model is proven unchanged. Raises if there are none."""
    small = shrink(config)
    try:
        return _check(kind, small, mesh, seed=0)
    except _Differs:
        # Rounding may tip a near tie between two experts. A real fault shows on any weights.
        return _check(kind, small, mesh, seed=1)


class _Differs(Unconvertible):
    pass


def _check(kind: type, small: HfConfig, mesh: Mesh, seed: int) -> Recipe:
    generator = torch.Generator().manual_seed(seed)
    untouched = _randomized(build(kind, small, torch.float32), generator)
    size = len(untouched.get_input_embeddings().weight)
    prompts = [torch.randint(3, min(size, 200), (n,), generator=generator) for n in LENGTHS]
    prompts[2][:SHARED] = prompts[0][:SHARED]
    set_attention(text_configs(untouched), "eager")
    wanted = [untouched(input_ids=p[None], use_cache=False).logits[0] for p in prompts]

    recipe = study(untouched, prompts[0])

    def compare(recipe: Recipe, mesh: Mesh = ALONE) -> None:
        _compare(_converted(kind, small, recipe, untouched, mesh), prompts, wanted)

    try:
        compare(recipe)
    except (AttributeError, TypeError, KeyError):  # A block's neighbours may reach into it.
        if not (recipe.attention or recipe.mlps):
            raise
        compare(recipe := replace(recipe, attention={}, mlps={}))
    if mesh.stages > 1:  # The stages take this part of the check together.
        try:
            compare(recipe, mesh.pipeline_only())
        except FleetwingError:
            raise
        except Exception as error:
            raise no_stages("its layers share more than their hidden states") from error
    return recipe


def _randomized(model: HfModel, generator: torch.Generator) -> HfModel:
    """Every weight matters, and none is at its default."""
    modules = text_modules(model)
    count = sum(p.numel() for module in modules.values() for p in module.parameters(False))
    if count > MAX_PARAMETERS:
        raise Unconvertible("its config cannot be shrunk for the equivalence check")
    weights = Weights(torch.float32, CPU)
    _allocate_text(model, weights)
    for name, target in weights.targets.items():
        values = torch.rand(target.shape, generator=generator).sub_(0.5)
        if len(target.shape) > 1:
            values *= (12 / target.shape[-1]) ** 0.5
        elif not name.endswith("bias"):
            values += 0.7
        target.put(values)
    for module in modules.values():
        # Unscaled scores make attention so sharp that, over many layers, it magnifies rounding.
        norm = getattr(getattr(module, "q_norm", None), "weight", None)
        if norm is not None and getattr(module, "scaling", None) == 1:
            norm.mul_(len(norm) ** -0.5)
    return model


def _allocate_text(model: HfModel, weights: Weights) -> None:
    """The towers are never run, but a model asks its first parameter for its device."""
    allocate(text_modules(model), weights)
    for module in model.modules():
        for name, tensor in list(module.named_parameters(recurse=False)):
            if tensor.is_meta:
                setattr(module, name, nn.Parameter(torch.zeros(()).expand(tensor.shape), False))


def _converted(
    kind: type, small: HfConfig, recipe: Recipe, source: HfModel, mesh: Mesh
) -> Converted:
    model, weights = build(kind, small, torch.float32), Weights(torch.float32, CPU, mesh=mesh)
    conversion = Conversion(model, recipe, weights)
    _allocate_text(model, weights)
    state = source.state_dict()
    for name, target in weights.targets.items():
        target.put(state[name])
    for name, buffer in model.named_buffers():
        if name in state:
            buffer.copy_(state[name])
    return Converted(conversion, 2 * max(LENGTHS))


def _compare(model: Converted, prompts: list[Tensor], wanted: list[Tensor]) -> None:
    rehearsal = Rehearsal(model, len(prompts), max(LENGTHS))
    rehearsal.share(2, 0, SHARED)
    for step in STEPS:
        entries = [(row, start, prompts[row][start:end].tolist()) for row, start, end in step]
        expected = torch.cat([wanted[row][start:end] for row, start, end in step])
        got, hidden = torch.empty_like(expected), model(rehearsal.batch(entries))
        if not model.link.mesh.last:
            continue
        model.logits(hidden, got)
        error = float((got - expected).abs().max() / expected.std())
        if not error < TOLERANCE:
            raise _Differs(f"batching changes its logits by {error:.2g} standard deviations")
