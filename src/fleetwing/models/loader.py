"""Chooses the path that runs a model, builds it, and fills its weights."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

import fleetwing.models.families  # noqa: F401  (Importing a family registers it.)
from fleetwing.core.config import ModelConfig
from fleetwing.core.errors import ModelError
from fleetwing.core.hub import fetch, read_config
from fleetwing.layers.mesh import ALONE, Indivisible, Mesh
from fleetwing.layers.weights import META, Weights
from fleetwing.models.checkpoint import load, settle_tie
from fleetwing.models.decoder import Decoder, DecoderStage
from fleetwing.models.dummy import fill_dummy
from fleetwing.models.model import Model
from fleetwing.models.predictor import PREFIX, no_predictor, with_predictor
from fleetwing.models.published import check_scheme, codings, open_decoded, report_widened
from fleetwing.models.settings import (
    batched_length,
    check_fit,
    choose_dtype,
    stated_vocabulary,
    unsteady,
    with_current_keys,
)
from fleetwing.models.source import Source
from fleetwing.models.spec import DecoderSpec, Family, HubConfig, check_spec, find_family
from fleetwing.models.split import check_stages, indivisible
from fleetwing.models.stacked_experts import native_names
from fleetwing.models.vision.decoder import SeeingDecoder, SeeingStage
from fleetwing.models.vision.loading import find_vision, with_tower
from fleetwing.models.vision.spec import VisionSpec

if TYPE_CHECKING:
    from fleetwing.layers.offload import Offload

log = logging.getLogger(__name__)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CAUSAL = (None, False, "vision")  # Values of use_bidirectional_attention under which text is.


def load_model(
    config: ModelConfig,
    device: torch.device,
    free_bytes: int,
    quantization: str | None = None,
    mesh: Mesh = ALONE,
    offload: "Offload | None" = None,
    *,
    adapted: bool = False,
    predictor: bool = False,
) -> Model:
    """`adapted` says that adapters will follow. `predictor` loads the prediction head too."""
    folder = fetch(config.model, config.revision)
    hub_config = read_config(folder, config.hf_overrides)
    model_type = hub_config.get("model_type")
    if not isinstance(model_type, str):
        raise ModelError("config.json names no model_type.", fix="Add it with --hf-overrides.")
    wanted = check_scheme(hub_config, quantization)
    dtype, original = choose_dtype(config, hub_config), stated_vocabulary(read_config(folder, None))
    weights = Weights(dtype, device, wanted, mesh, offload, adapted, original)

    why = "--model-impl asks for Transformers' code."
    if config.model_impl != "transformers":
        family = find_family(model_type)
        try:
            spec, length = _describe(config, hub_config, family)
            check_spec(spec, mesh)
            vision = find_vision(config, hub_config, spec)
        except ModelError as error:
            if config.model_impl == "native":
                raise ModelError(error.message, fix=error.fix or "Use --model-impl auto.") from None
            why = error.message
        else:
            log.info(f"Model path: native. Fleetwing has its own decoder for {model_type}.")
            spec = with_predictor(spec, predictor)
            return _load_native(config, spec, vision, length, weights, free_bytes)

    if predictor:
        raise no_predictor(f"it would not run on the native decoder. {why.rstrip('.')}")
    from fleetwing.models.hf.loader import load_transformers  # The import takes seconds.

    return load_transformers(config, hub_config, weights, free_bytes, why)


def _describe(
    config: ModelConfig, hub_config: HubConfig, family: Family | None
) -> tuple[DecoderSpec, int]:
    """The native spec and its context, or an error that says why there is none."""
    if family is None:
        raise ModelError(f"There is no native decoder for {hub_config['model_type']} models.")
    if config.trust_remote_code and "AutoModelForCausalLM" in hub_config.get("auto_map", {}):
        if config.model_impl == "auto":
            raise ModelError("The model brings its own code, and --trust-remote-code is set.")
        log.warning("The model's own code is not run: --model-impl is native.")
    text = hub_config.get("text_config") or hub_config
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") not in CAUSAL:
        raise ModelError("The native decoder has no bidirectional attention.")
    try:
        spec = family(with_current_keys(hub_config))
    except KeyError as error:
        raise ModelError(f"config.json lacks {error}.", fix="Add it with --hf-overrides.") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"config.json holds a value of the wrong kind: {error}.") from None
    length = batched_length(config, spec.max_length, spec.steady_length)
    if length is None:
        raise ModelError(f"The native decoder cannot run it: {unsteady(spec.steady_length)}.")
    if length < spec.max_length and not config.max_model_len:
        log.warning(f"The context is cut short, since {unsteady(length)}. See --max-model-len.")
    return spec, length


def _load_native(
    config: ModelConfig,
    spec: DecoderSpec,
    vision: VisionSpec | None,
    length: int,
    weights: Weights,
    free_bytes: int,
) -> Model:
    mesh = weights.mesh
    check_stages(mesh, len(spec.layers))
    decoder: Callable[..., Decoder] = Decoder if mesh.stages == 1 else DecoderStage
    if vision:
        spec = with_tower(spec, vision)
        decoder = partial(SeeingDecoder if mesh.stages == 1 else SeeingStage, vision=vision)
    # Only its tensors tell what a quantized checkpoint needs. Any other is not fetched in vain.
    dummy, tensors = config.load_format == "dummy", None
    if callable(weights.quantization) and not dummy:
        tensors = native_names(spec, open_decoded(config))
        weights.quantization = codings(tensors, weights.quantization)
    try:
        needed = decoder(weights.blank(META), spec, 1).weight_bytes
    except Indivisible as error:
        raise indivisible(error, mesh, lambda m: Decoder(weights.blank(META, m), spec, 1)) from None
    check_fit(needed, free_bytes, weights.device)
    if not dummy:
        tensors = tensors or native_names(spec, open_decoded(config))
        if spec.predictor and not any(name.startswith(f"{PREFIX}.") for name in tensors):
            raise no_predictor(f"its checkpoint has no {PREFIX} tensors")
        spec = replace(spec, tied=spec.tied and settle_tie(tensors, EMBEDDING, HEAD))
    model = decoder(weights, spec, length)
    model.source = Source(
        weights, partial(native_names, spec), {HEAD: EMBEDDING} if spec.tied else {}
    )
    if tensors is None:
        fill_dummy(weights, config.seed or 0)
        return model
    load({n: t for n, t in tensors.items() if not weights.is_elsewhere(n)}, weights.targets)
    report_widened(tensors, weights)
    return model
