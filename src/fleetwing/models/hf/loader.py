"""Loads a model on Transformers' code: converted if the check allows, or else as it is."""

import copy
import gc
import logging
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fleetwing.core.config import ModelConfig
from fleetwing.core.errors import ConfigError, FleetwingError, ModelError
from fleetwing.layers.mesh import Indivisible, Mesh
from fleetwing.layers.weights import META, Weights
from fleetwing.models.checkpoint import load
from fleetwing.models.dummy import fill_dummy
from fleetwing.models.hf.convert import Conversion
from fleetwing.models.hf.converted import Converted
from fleetwing.models.hf.equivalence import find_recipe
from fleetwing.models.hf.fallback import Fallback
from fleetwing.models.hf.passes import Unconvertible
from fleetwing.models.hf.skeleton import (
    HfConfig,
    HfModel,
    allocate,
    build,
    find_classes,
    saved_buffers,
)
from fleetwing.models.hf.tensors import arrange, source_of, ties_of
from fleetwing.models.model import Model
from fleetwing.models.published import codings, open_decoded, report_widened
from fleetwing.models.settings import batched_length, check_fit, choose_length, unsteady
from fleetwing.models.source import Source
from fleetwing.models.spec import HubConfig
from fleetwing.models.split import indivisible
from fleetwing.models.vision.encodings import any_length
from fleetwing.ops.op import using

log = logging.getLogger(__name__)
LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
UNSTATED_LENGTH = 8192  # For models that have no positions, and so no limit of their own.


@torch.inference_mode()
@using({})  # Models are tried on the reference ops: their weights are not packed yet.
def load_transformers(
    config: ModelConfig, hub_config: HubConfig, weights: Weights, free_bytes: int, why: str
) -> Model:
    """`weights` is a pattern for the ones that are used. `why` says why it is not native."""
    try:
        loading = _Loading(config, hub_config, weights, free_bytes)
        try:
            with any_length():
                model = loading.converted()
            log.info(f"Model path: transformers. {why} It passed the equivalence check.")
            return model
        except Unconvertible as error:
            reason = str(error)
        if config.model_impl == "transformers":
            raise ModelError(
                f"This {hub_config['model_type']} model cannot be batched, since {reason}.",
                fix="Use --model-impl auto, which runs it on the slower fallback path.",
            )
        if weights.mesh.world_size > 1 or weights.offload:
            raise ConfigError(
                f"This {hub_config['model_type']} model runs on the fallback path, since {reason}. "
                "That path can neither split a model nor offload it.",
                fix="Leave out --tensor-parallel-size, --pipeline-parallel-size "
                "and --cpu-offload-gb.",
            )
        log.warning(
            f"Model path: fallback. {why} It cannot be batched, since {reason}. "
            "Each request runs alone on Transformers' own cache, which is much slower."
        )
        return loading.fallback()
    except FleetwingError:
        raise
    except Exception as error:
        log.debug("Transformers' code failed.", exc_info=True)
        name = hub_config["model_type"]
        raise ModelError(f"Fleetwing cannot run this {name} model: {_brief(error)}.") from error


class _Loading:
    def __init__(
        self, config: ModelConfig, hub_config: HubConfig, weights: Weights, free_bytes: int
    ) -> None:
        self.config, self.pattern, self.free_bytes = config, weights, free_bytes
        self.kind, self.hf_config = find_classes(config, hub_config)
        self.supported, self.steady = _context(self.hf_config, config.max_model_len)
        self.length = choose_length(config, self.supported)
        self.saved = None if config.load_format == "dummy" else open_decoded(config)

    def converted(self) -> Converted:
        length = batched_length(self.config, self.supported, self.steady)
        if length is None:
            raise Unconvertible(unsteady(self.steady))
        kinds = getattr(self.hf_config.get_text_config(), "layer_types", None) or ()
        recurrent = any(re.search("linear|mamba|conv", kind) for kind in kinds)
        if recurrent or getattr(self.kind, "_is_stateful", False):
            raise Unconvertible("its layers keep state other than keys and values")
        mesh = self.pattern.mesh
        recipe = _attempt(lambda: find_recipe(self.kind, self.hf_config, mesh))

        def lay_out(other: Mesh) -> Conversion:
            skeleton = build(self.kind, self.hf_config, self.pattern.dtype)
            return Conversion(skeleton, recipe, self.pattern.blank(META, other))

        try:
            conversion, _ = self._load(lambda m, w: _attempt(lambda: Conversion(m, recipe, w)))
        except Indivisible as error:
            raise indivisible(error, mesh, lay_out) from None
        model = _attempt(lambda: Converted(conversion, length))
        model.source = self._source(conversion.weights)
        conversion.report()
        if length < self.length:
            log.warning(f"The context is cut short, since {unsteady(length)}. See --max-model-len.")
        # The CPU captures calls of our ops alone, and would miss the model's own arithmetic.
        model.capturable = self.pattern.device.type != "cpu" and mesh.capturable
        if model.capturable and (syncs := _attempt(model.host_syncs)):
            model.capturable = False
            log.warning(f"Steps are not captured: the model waits on {', '.join(sorted(syncs))}.")
        return model

    def fallback(self) -> Fallback:
        if isinstance(self.pattern.quantization, str):
            raise ConfigError(
                "A model on the fallback path cannot be quantized.", fix="Leave out --quantization."
            )
        gc.collect()  # A conversion that failed late may still hold a copy of the weights.
        model, weights = self._load(lambda model, weights: model)
        fallback = Fallback(model, weights, self.length, self.steady)
        fallback.source = self._source(weights)
        return fallback

    def _source(self, weights: Weights) -> Source:
        kind, config = self.kind, self.hf_config
        return source_of(weights, self._ties, lambda: build(kind, config, weights.dtype))

    def _load(self, adapt: Callable[[HfModel, Weights], Any]) -> tuple[Any, Weights]:
        model = build(self.kind, self.hf_config, self.pattern.dtype)
        tensors = None if self.saved is None else arrange(model, self.saved)
        self._ties = ties_of(model)
        if tensors is not None:
            self.pattern.quantization = codings(tensors, self.pattern.quantization)
        if sum(parameter.nbytes for parameter in model.parameters()) > self.free_bytes:
            trial, counted = copy.deepcopy(model), self.pattern.blank(META)
            adapt(trial, counted)  # Quantized, it may yet fit.
            allocate(dict(trial.named_modules()), counted)
            check_fit(counted.device_bytes, self.free_bytes, self.pattern.device)

        weights = self.pattern.blank(self.pattern.device)
        adapted = adapt(model, weights)
        allocate(dict(model.named_modules()), weights)
        if tensors is None:
            fill_dummy(weights, self.config.seed or 0)
            return adapted, weights
        buffers = saved_buffers(model)
        for name, buffer in buffers.items():
            weights.fill_from(name, buffer)
        counts = [name for name, p in model.named_parameters() if not p.is_floating_point()]
        tensors = {n: t for n, t in tensors.items() if not weights.is_elsewhere(n)}
        load(tensors, weights.targets, exact=[*buffers, *counts])
        report_widened(tensors, weights)
        return adapted, weights


def _attempt(step: Callable[[], Any]) -> Any:
    """The model's code was not written for our layers, so any error is a verdict."""
    try:
        return step()
    except (ConfigError, Indivisible):
        raise
    except Unconvertible:
        log.debug("The conversion was refused.", exc_info=True)
        raise
    except Exception as error:
        log.debug("The conversion failed.", exc_info=True)
        if "Mask" in str(error):
            raise Unconvertible("it reads its attention mask itself") from error
        raise Unconvertible(f"it fails the equivalence check ({_brief(error)})") from error


def _context(config: HfConfig, asked: int | None) -> tuple[int, int | None]:
    """The longest context, and the length at which longrope changes its factors."""
    text = config.get_text_config()
    stated = (n for name in LENGTHS if (n := getattr(text, name, None) or 0) > 0)
    length, steady = next(stated, asked or UNSTATED_LENGTH), None
    ropes = getattr(text, "rope_parameters", None) or {}
    for rope in tree_leaves(ropes, lambda x: isinstance(x, dict) and "rope_type" in x):
        if isinstance(rope, dict) and (trained := rope.get("original_max_position_embeddings")):
            if rope["rope_type"] == "yarn":
                length = max(length, int(trained * (rope.get("factor") or 1)))
            elif rope["rope_type"] == "longrope":
                steady = trained
    return length, steady


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.')}"
