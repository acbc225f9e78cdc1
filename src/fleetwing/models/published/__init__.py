"""Checkpoints that were quantized before they were published.

Each scheme has a module. Its `check` refuses what it cannot read and gives the usual coding, and
its `decode` replaces each quantized module's tensors by one `weight`.
"""

import logging
import re
from importlib import import_module
from types import ModuleType
from typing import Any

from fleetwing.core.config import ModelConfig
from fleetwing.core.errors import ConfigError, ModelError
from fleetwing.core.hub import fetch, read_config
from fleetwing.layers.quant.at_load import Quantization
from fleetwing.layers.quant.kept import Coding
from fleetwing.layers.weights import Weights
from fleetwing.models.checkpoint import Tensors, open_checkpoint
from fleetwing.models.published.matrix import unsupported
from fleetwing.ops.quantized import Quantized

log = logging.getLogger(__name__)
SCHEMES = {
    "awq": "awq",
    "compressed-tensors": "compressed",
    "fbgemm_fp8": "scaled",
    "fp8": "scaled",
    "gptq": "gptq",
    "mxfp4": "mxfp4",
}
SKIP_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert")
# Activations and the KV cache get their scales as they are computed, where they are rounded at all.
CALIBRATION = re.compile(r"\.((input|output|activation|q|k|v|kv)_(scale(_ub)?|zero_point))$")


def check_scheme(hub_config: dict[str, Any], method: str | None) -> Quantization:
    """The quantization that the config implies. Real tensors then overrule it: see `codings`."""
    scheme = _scheme(hub_config)
    if scheme is None:
        return method
    try:
        coding: Coding | None = _reader(scheme).check(scheme)
        skipped = [_pattern(entry) for key in SKIP_LISTS for entry in scheme.get(key) or ()]
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise ModelError(f"The quantization_config is invalid: {error}.") from None
    if method and method != (coding and coding.format):
        raise ConfigError(
            f"--quantization is {method}, but the checkpoint is already quantized "
            f"with {scheme['quant_method']}.",
            fix="Leave out --quantization.",
        )
    if scheme["quant_method"] == "mxfp4":  # It leaves out all but gpt-oss's experts, listed or not.
        skipped.append(re.compile(r"^(?!.*\.mlp\.experts\.\d)"))
        coding = coding if hub_config.get("model_type") == "gpt_oss" else None
    return lambda name: (
        None if any(skip.search(name.removesuffix(".weight")) for skip in skipped) else coding
    )


def open_decoded(config: ModelConfig) -> Tensors:
    """The checkpoint, with each quantized linear as one tensor."""
    tensors = open_checkpoint(config)
    scheme = _scheme(read_config(fetch(config.model, config.revision), config.hf_overrides))
    if scheme is not None:
        tensors = {name: t for name, t in tensors.items() if not CALIBRATION.search(name)}
        _reader(scheme).decode(tensors, scheme)
    return tensors


def codings(tensors: Tensors, quantization: Quantization) -> Quantization:
    if not callable(quantization):
        return quantization
    found = {name: stored.codes.coding for name, stored in tensors.items() if stored.codes}
    # Experts share their input, so each cannot have it in an order of its own.
    return {n: c for n, c in found.items() if c.order is None or ".experts." not in n}.get


def report_widened(tensors: Tensors, weights: Weights) -> None:
    widened = [
        name
        for name, target in weights.targets.items()
        if tensors[name].decoded and not isinstance(target.matrix, Quantized)
    ]
    if widened:
        dtype = str(weights.dtype).removeprefix("torch.")
        log.warning(
            f"{len(widened):,} quantized tensors, such as {widened[0]}, are held in {dtype}: "
            "no kernel reads them as they are. They take that dtype's memory and time."
        )


def _scheme(hub_config: dict[str, Any]) -> dict[str, Any] | None:
    sections = (hub_config, hub_config.get("text_config") or {})
    keys = ("quantization_config", "compression_config")
    return next((section[key] for section in sections for key in keys if section.get(key)), None)


def _reader(scheme: dict[str, Any]) -> ModuleType:
    if (method := scheme.get("quant_method")) not in SCHEMES:
        raise unsupported(repr(method))
    return import_module(f"{__name__}.{SCHEMES[method]}")


def _pattern(entry: str) -> re.Pattern[str]:
    if entry.startswith("re:"):
        return re.compile(f"^(?:{entry[3:]})")
    name = re.escape(entry).replace(r"\*", ".*")
    return re.compile(rf"(^|\.){name}($|\.)")
