"""Reads a checkpoint into a model's weights, after checking that the two agree."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fleetwing.core.errors import ModelError
from fleetwing.core.hub import read_json
from fleetwing.core.progress import progress
from fleetwing.layers.weights import Target

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
DERIVED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")  # Saved by old releases.
FLOATS = {"F16", "BF16", "F32", "F64"}
READERS = 8


def shard_names(folder: Path) -> list[str]:
    if (folder / INDEX).exists() and not (folder / SINGLE).exists():
        return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    return [SINGLE]


class Checkpoint:
    """The tensors of a folder's safetensors shards, mapped and not yet read."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}
        for shard in shard_names(folder):
            file = _open(folder / shard)
            names = [name for name in file.keys() if not DERIVED.search(name)]  # noqa: SIM118
            self._files |= dict.fromkeys(names, file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def drop(self, name: str) -> None:
        del self._files[name]

    def load(self, targets: dict[str, Target]) -> None:
        self._verify(targets)

        @torch.inference_mode()
        def copy(name: str) -> int:
            tensor = self.read(name)
            targets[name].put(tensor)
            return tensor.numel()

        total = sum(torch.Size(target.shape).numel() for target in targets.values())
        with ThreadPoolExecutor(READERS) as pool, progress("Loading weights", total) as advance:
            for count in pool.map(copy, self._files):
                advance(count)

    def _verify(self, targets: dict[str, Target]) -> None:
        problems = []
        if missing := targets.keys() - self._files.keys():
            problems.append(f"missing: {_some(missing)}")
        if unexpected := self._files.keys() - targets.keys():
            problems.append(f"unexpected: {_some(unexpected)}")
        wrong = []
        for name in targets.keys() & self._files.keys():
            header = self._files[name].get_slice(name)
            if (shape := header.get_shape()) != (wanted := list(targets[name].shape)):
                wrong.append(f"{name} is {shape} but should be {wanted}")
            elif header.get_dtype() not in FLOATS:
                wrong.append(f"{name} holds {header.get_dtype()} values")
        if wrong:
            problems.append(f"misshapen: {_some(wrong)}")
        if problems:
            raise ModelError(
                f"The checkpoint's tensors do not match its config.json; {'; '.join(problems)}.",
                fix="Fetch the model again, or correct the config with --hf-overrides.",
            )


def _open(path: Path) -> Any:
    if not path.exists():
        raise ModelError(
            f"The checkpoint has no {path.name}.",
            fix="Fetch the model again, or use --load-format dummy for random weights.",
        )
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is truncated or damaged ({error}).", fix="Delete it and fetch it again."
        ) from None


def _some(names: Iterable[str], shown: int = 3) -> str:
    names = sorted(names)
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
