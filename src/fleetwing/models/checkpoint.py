"""Reads a checkpoint into a model's weights, after checking that the two agree."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fleetwing.core.config import ModelConfig
from fleetwing.core.errors import ModelError
from fleetwing.core.hub import fetch, read_json
from fleetwing.core.progress import progress
from fleetwing.layers.quant.kept import Coding
from fleetwing.layers.weights import Target
from fleetwing.ops.quantized import Quantized

FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
DERIVED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")  # Saved by old releases.
FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
CODES = {"F8_E4M3": "float8_e4m3fn", "I8": "int8", "U8": "uint8", "I32": "int32"}
READERS = 8


@dataclass(frozen=True)
class InMemory(ModelConfig):
    """A model whose tensors are given, and whose folder need hold no weights."""

    tensors: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)


class Codes(NamedTuple):
    """A quantized tensor, in a form that the kernels read."""

    coding: Coding
    read: Callable[[], Quantized]


@dataclass(frozen=True)
class Stored:
    """A checkpoint's tensor, not yet read."""

    shape: tuple[int, ...]
    dtype: str  # torch's name for the usual ones; otherwise the file's own.
    read: Callable[[], Tensor]
    codes: Codes | None = None  # What `read` decodes, if the kernels can read that.
    decoded: bool = False  # It is quantized in the checkpoint.
    spare: bool = False  # The model may have no use for it.

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), lambda: tensor)

    def view(self, change: Callable[[Tensor], Tensor]) -> Self:
        shape = change(torch.empty(self.shape, device="meta")).shape
        return replace(self, shape=tuple(shape), read=lambda: change(self.read()), codes=None)

    def split(self, sizes: list[int]) -> list[Self]:
        """Its rows, in parts. The last takes what is left, so that a wrong size shows."""
        cuts = [sum(sizes[:i]) for i in range(1, len(sizes))]
        return [self._rows(slice(*ends)) for ends in pairwise([0, *cuts, None])]

    def _rows(self, rows: slice) -> Self:
        whole = self.codes
        codes = whole and Codes(whole.coding, lambda: whole.read()[rows])
        return replace(self.view(lambda tensor: tensor[rows]), codes=codes)


Tensors = dict[str, Stored]


def open_checkpoint(config: ModelConfig) -> Tensors:
    """Map the model's files, fetching them if need be. Safetensors come before .bin files."""
    if isinstance(config, InMemory):
        return from_memory(config.tensors)
    names = [name for kind, name in FILES.items() if config.load_format in ("auto", kind)]
    for name in names:
        folder = fetch(config.model, config.revision, [name, f"{name}.index.json"])
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            shards = [name]
        elif index.exists():
            shards = sorted(set(read_json(index).get("weight_map", {}).values()))
            fetch(config.model, config.revision, shards)
        else:
            continue
        tensors = (item for shard in shards for item in open_file(folder / shard).items())
        return {name: stored for name, stored in tensors if not DERIVED.search(name)}
    raise _no_file(" or ".join(names))


def from_memory(tensors: dict[str, Tensor]) -> Tensors:
    return {name: Stored.of(t) for name, t in tensors.items() if not DERIVED.search(name)}


def settle_tie(tensors: Tensors, kept: str, other: str) -> bool:
    """Whether two tied tensors are one, which is then left under `kept` alone.

    As in Transformers, either name will do, and two that differ untie.
    """
    if other in tensors:
        if kept in tensors and not torch.equal(tensors[kept].read(), tensors[other].read()):
            return False
        tensors[kept] = tensors.pop(other)
    return True


def load(tensors: Tensors, targets: dict[str, Target], exact: Iterable[str] = ()) -> None:
    """Fill every target. Those named in `exact` hold integers or flags, and not weights."""
    tensors = {name: s for name, s in tensors.items() if name in targets or not s.spare}
    if problems := differences(tensors, targets, set(exact)):
        raise mismatch(problems)

    @torch.inference_mode()
    def copy(name: str) -> int:
        stored, target = tensors[name], targets[name]
        codes = stored.codes if isinstance(target.matrix, Quantized) else None
        target.put((codes or stored).read())
        return torch.Size(stored.shape).numel()

    total = sum(torch.Size(stored.shape).numel() for stored in tensors.values())
    with ThreadPoolExecutor(READERS) as pool, progress("Loading weights", total) as advance:
        for count in pool.map(copy, tensors):
            advance(count)


def differences(tensors: Tensors, targets: dict[str, Target], exact: set[str]) -> str:
    problems = []
    if missing := targets.keys() - tensors.keys():
        problems.append(f"missing: {_some(missing)}")
    if unexpected := tensors.keys() - targets.keys():
        problems.append(f"unexpected: {_some(unexpected)}")
    wrong = []
    for name in targets.keys() & tensors.keys():
        stored, target = tensors[name], targets[name]
        if stored.shape != target.shape:
            wrong.append(f"{name} is {list(stored.shape)} but should be {list(target.shape)}")
        elif stored.dtype not in FLOATS.values() and name not in exact:
            wrong.append(f"{name} holds {stored.dtype} values")
    if wrong:
        problems.append(f"misshapen: {_some(wrong)}")
    return "; ".join(problems)


def mismatch(problem: str) -> ModelError:
    return ModelError(
        f"The checkpoint's tensors do not match its config.json; {problem}.",
        fix="Fetch the model again, or correct the config with --hf-overrides.",
    )


def open_file(path: Path) -> Tensors:
    if not path.exists():
        raise _no_file(path.name)
    try:
        return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} is damaged, or holds Python objects, which could run code.",
            fix="Fetch it again, or use a checkpoint in safetensors.",
        ) from None
    except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise ModelError(
            f"{path} is truncated or damaged ({error}).", fix="Delete it and fetch it again."
        ) from None


def _open_safetensors(path: Path) -> Tensors:
    file, tensors = safe_open(path, "pt"), {}
    for name in file.keys():  # noqa: SIM118
        header = file.get_slice(name)
        dtype = (FLOATS | CODES).get(header.get_dtype(), header.get_dtype())
        tensors[name] = Stored(tuple(header.get_shape()), dtype, partial(file.get_tensor, name))
    return tensors


def _open_pickle(path: Path) -> Tensors:
    state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
        raise ValueError("it is not a dictionary of tensors")
    return {name: Stored.of(tensor) for name, tensor in state.items()}


def _no_file(name: str) -> ModelError:
    return ModelError(
        f"The checkpoint has no {name}.",
        fix="Fetch the model again, or use --load-format dummy for random weights.",
    )


def _some(names: Iterable[str], shown: int = 3) -> str:
    names = sorted(names)
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
