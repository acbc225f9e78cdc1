"""Reads an adapter into host memory, after checking it against the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fleetwing.core.errors import ModelError
from fleetwing.core.peft import WHOLE, Options, PeftFolder
from fleetwing.layers.lora import LoraProduct
from fleetwing.layers.mesh import Shard
from fleetwing.models.checkpoint import Stored, Tensors, open_file

MERGE = "Merge it into the model with PEFT's merge_and_unload, and serve the result."
MOST_DROPPED = 4096  # Resizing to the tokenizer's length drops the padding of a vocabulary.


class Site(NamedTuple):
    """One of the checkpoint's linears."""

    product: LoraProduct
    part: int
    shape: tuple[int, int]  # Before sharding.
    shard: Shard | None


@dataclass(frozen=True)
class Base:
    """What an adapter must fit."""

    sites: dict[str, Site]
    rename: Callable[[Tensors], Tensors]
    dtype: torch.dtype
    max_rank: int
    embedding: str
    head: str | None  # None if it is tied to the embedding.
    vocab_size: int
    hidden_size: int
    spare_tokens: int


@dataclass
class Table:
    """An embedding or an output layer: (whole, with `rows` at `indices`) + left @ right."""

    whole: Tensor | None = None  # None is the base model's.
    rows: tuple[Tensor, Tensor] | None = None
    delta: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class Loaded:
    pairs: list[tuple[Site, Tensor, Tensor]]  # A, and B with the scale in it.
    tables: tuple[Table, Table] | None
    vocab_size: int


def read_adapter(folder: PeftFolder, base: Base) -> Loaded:
    saved, pairs = open_file(folder.file), []
    ends: dict[str, tuple[str, dict[str, Tensor]]] = {}
    for module, names in folder.modules.items():
        tensors = {role: _read(saved[name], name, base.dtype) for role, name in names.items()}
        renamed = _rows_by_name(base, module, 1)
        if base.embedding in renamed:
            ends["embedding"] = module, tensors
        elif (base.head or "lm_head") in renamed:
            ends["head"] = module, tensors
        else:
            pairs += _pairs(module, tensors, folder.options, base)
    if bool(ends) != folder.adapter.own_vocabulary:
        raise ModelError("Fleetwing cannot tell which layers of the adapter face the vocabulary.")
    size = folder.adapter.vocab_size or base.vocab_size
    return Loaded(pairs, _tables(ends, folder.options, base, size) if ends else None, size)


def _read(stored: Stored, name: str, dtype: torch.dtype) -> Tensor:
    """A copy, since a training run may well write the file again."""
    tensor = stored.read()
    if not tensor.is_floating_point():
        raise ModelError(f"The adapter's {name} holds {stored.dtype} values.")
    return _finite(tensor.to(torch.float32 if "lora_" in name else dtype, copy=True), name)


def _finite(tensor: Tensor, name: str) -> Tensor:
    """The kernels mask by multiplying with zero, so a NaN would reach other adapters' requests."""
    if not tensor.isfinite().all():
        raise ModelError(f"The adapter's {name} holds NaN or infinity in {tensor.dtype}.")
    return tensor


def _rows_by_name(base: Base, module: str, outputs: int) -> dict[str, Tensor]:
    """The model's names for a module, which it may split, and the outputs that each one has."""
    numbers = torch.arange(outputs)[:, None]
    for layout in (numbers, numbers.T):  # GPT-2 saves its linears transposed.
        renamed = base.rename({f"{module}.weight": Stored.of(layout)})
        if all(stored.shape[1] == 1 for stored in renamed.values()):
            break
    return {name.removesuffix(".weight"): s.read().flatten() for name, s in renamed.items()}


def _factors(
    module: str, a: Tensor | None, b: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    if a is None or b is None:
        raise ModelError(f"The adapter has only one of the two matrices for {module}.")
    rank = options.rank(module)
    if (a.ndim, b.ndim) != (2, 2) or not len(a) == b.shape[1] == rank > 0:
        raise ModelError(
            f"The adapter's config gives {module} rank {rank}, but its matrices are "
            f"{list(a.shape)} and {list(b.shape)}."
        )
    return a, b * options.scale(module)


def _pairs(
    module: str, tensors: dict[str, Tensor], options: Options, base: Base
) -> list[tuple[Site, Tensor, Tensor]]:
    if tensors.keys() - {"a", "b"}:
        raise ModelError(
            f"The adapter replaces {module}, but only the embedding and the output layer can be.",
            fix=MERGE,
        )
    a, b = _factors(module, tensors.get("a"), tensors.get("b"), options)
    if len(a) > base.max_rank:
        raise ModelError(
            f"The adapter has rank {len(a)} at {module}, and the limit is {base.max_rank}.",
            fix="Raise --max-lora-rank.",
        )
    pairs = []
    for name, rows in _rows_by_name(base, module, len(b)).items():
        site = base.sites.get(name)
        if site is None or not site.product.by_token:
            raise ModelError(
                f"The adapter changes {module}, which is no linear layer of this language model. "
                "Routed experts and vision towers take no adapters.",
                fix="Check that it was made for this model. If so: " + MERGE,
            )
        _check_shape(module, (len(rows), a.shape[1]), site.shape)
        left, right = b[rows], a
        if shard := site.shard:
            left, right = (shard.of(left), right) if shard.dim == 0 else (left, shard.of(right))
        right, left = (_finite(matrix.to(base.dtype), module) for matrix in (right, left))
        pairs.append((site, right, left))
    return pairs


def _tables(
    ends: dict[str, tuple[str, dict[str, Tensor]]], options: Options, base: Base, size: int
) -> tuple[Table, Table]:
    if not -MOST_DROPPED <= size - base.vocab_size <= base.spare_tokens:
        raise ModelError(
            f"The adapter's vocabulary has {size:,} tokens, and the model's {base.vocab_size:,}.",
            fix="Check that it was made for this model, or raise --lora-extra-vocab-size.",
        )
    shape, tables, shared, follow = (size, base.hidden_size), [], Table(), []
    for end in ("embedding", "head"):
        module, tensors = ends.get(end, ("", {}))
        table = _table(module, tensors, options, shape)
        tables.append(table)
        if any(module.endswith(name) for name in options.modules_to_save or ()):
            original = tensors.get("base")  # PEFT trained a copy, which is tied to nothing.
        else:
            original = table.whole
            follow.append(table)
        shared.whole = original if shared.whole is None else shared.whole
        shared.rows = shared.rows or table.rows
    if base.head is None:
        for table in follow:
            table.whole = shared.whole if table.whole is None else table.whole
            table.rows = table.rows or shared.rows
    if size > base.vocab_size and any(table.whole is None for table in tables):
        raise ModelError(
            "The adapter adds tokens, but lacks the embedding or the output layer for them.",
            fix="Save it with save_embedding_layers=True.",
        )
    return tables[0], tables[1]


def _table(
    module: str, tensors: dict[str, Tensor], options: Options, shape: tuple[int, int]
) -> Table:
    table = Table(next((tensors[role] for role in WHOLE if role in tensors), None))
    if table.whole is not None:
        _check_shape(module, table.whole.shape, shape)
    if tensors.keys() & {"a", "b"}:
        a, b = _factors(module, tensors.get("a"), tensors.get("b"), options)
        table.delta = b, a
    elif tensors.keys() & {"embedding_a", "embedding_b"}:
        a, b = _factors(module, tensors.get("embedding_a"), tensors.get("embedding_b"), options)
        table.delta = a.T, b.T
    if table.delta:
        _check_shape(module, (len(table.delta[0]), table.delta[1].shape[1]), shape)
    if "tokens" in tensors:
        indices = options.token_indices(module)
        _check_shape(module, tensors["tokens"].shape, (len(indices), shape[1]))
        if not all(0 <= index < shape[0] for index in indices):
            raise ModelError(f"The adapter trains a token beyond its {shape[0]:,}.")
        table.rows = torch.tensor(indices, dtype=torch.long), tensors["tokens"]
    return table


def _check_shape(module: str, got: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if tuple(got) != wanted:
        raise ModelError(
            f"The adapter takes {module} to be {list(got)}, but it is {list(wanted)}.",
            fix="Serve it with the base model that it was made for.",
        )
