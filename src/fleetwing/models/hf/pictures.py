"""Brings a request's images into the steps that compute its prompt, however those are cut.

At admission the model's own code reads the prompt, up to the door of its language model. Mostly
all it has done by then is to fill in embeddings and positions, which the steps can slice. If it
has done more, such as to let an image's tokens see each other, it goes on through the layers,
and the steps take its keys and values in place of their own.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fleetwing.core.errors import RequestError
from fleetwing.core.request import Request
from fleetwing.layers.batch import Batch
from fleetwing.models.hf import hook
from fleetwing.models.hf.encoder import ImageEncoder
from fleetwing.models.hf.passes import Link, Mask, PagedPass, WholePass
from fleetwing.models.vision.encodings import any_length, refusal
from fleetwing.ops.attention import Layout

MAX_ROWS = 2**16


@dataclass
class Prompt:
    """Up to the end of its last image."""

    end: int
    where: np.ndarray  # The placeholders.
    embeddings: Tensor | None = None  # Theirs.
    positions: Tensor | None = None  # [axes, tokens], where they are not simply counted.
    kv: list[Tensor] = field(default_factory=list)
    hidden: Tensor | None = None


class _EmbeddingsSuffice(Exception):
    pass


class Pictures:
    def __init__(self, encoder: ImageEncoder, link: Link, layers: int) -> None:
        self.encoder, self.model, self.link, self.layers = encoder, encoder.model, link, layers
        self._prompts: dict[int, Prompt] = {}
        # By row. An image with 3-D positions takes fewer than it has tokens, so later text moves.
        self._shifts = (
            torch.zeros(MAX_ROWS, dtype=torch.long, device=encoder.device)
            if hasattr(self.model.base_model, "get_rope_index")
            else None
        )

    def admit(self, row: int, request: Request) -> None:
        try:
            with any_length():
                prompt = self._read(request)
        except Exception as error:
            raise refusal(error) from error
        self._prompts[row] = prompt
        if prompt.positions is not None:
            assert self._shifts is not None
            self._shifts[row] = prompt.positions.max() + 1 - len(request.prompt)

    def release(self, row: int) -> None:
        self._prompts.pop(row, None)
        if self._shifts is not None:
            self._shifts[row].zero_()

    def spans(self, layout: Layout | None) -> list[tuple[Prompt, slice, slice]]:
        """For each entry with an image still to come: its tokens in the prompt and in the step."""
        if layout is None or not self._prompts:
            return []
        spans, seen = [], set()
        entries = np.stack([layout.rows, layout.starts, layout.counts, layout.offsets], axis=1)
        for row, start, count, offset in entries.tolist():
            prompt = self._prompts.get(row)
            if prompt and start >= prompt.end and row not in seen:
                del self._prompts[row]
            elif prompt and start < prompt.end:
                seen.add(row)  # Its drafts may follow, as entries of their own.
                count = min(count, prompt.end - start)
                spans.append((prompt, slice(start, start + count), slice(offset, offset + count)))
        return spans

    def prepare(self, current: PagedPass, positions: Tensor) -> Tensor:
        """Tell the pass what it is to take from the prompts, and return its positions."""
        if self._shifts is not None:
            positions = positions + self._shifts[current.batch.rows]
        places, embeddings = [], []
        for prompt, source, step in self.spans(current.batch.layout):
            if prompt.positions is not None:
                if positions.ndim == 2:
                    positions = positions.repeat(len(prompt.positions), 1, 1)
                positions[:, 0, step] = prompt.positions[:, source]
            if prompt.embeddings is None:
                current.known.append((step, [layer[source] for layer in prompt.kv]))
            else:
                first, last = np.searchsorted(prompt.where, [source.start, source.stop])
                places.append(prompt.where[first:last] - source.start + step.start)
                embeddings.append(prompt.embeddings[first:last])
        if places:
            index = torch.from_numpy(np.concatenate(places)).to(current.device)
            current.embeddings = index, torch.cat(embeddings)
        return positions

    def finish(self, batch: Batch, hidden: Tensor) -> None:
        for prompt, source, step in self.spans(batch.layout):
            if prompt.hidden is not None:
                hidden[step] = prompt.hidden[source]

    def _read(self, request: Request) -> Prompt:
        assert request.images
        where = np.sort(np.concatenate(request.images.positions)).astype(np.int64)
        prompt = Prompt(int(where[-1]) + 1, where)
        ids = torch.tensor(request.prompt, device=self.encoder.device)
        whole = WholePass(len(ids), ids.device)
        at_door = partial(self._at_door, prompt, ids)
        try:
            with self.model.get_decoder().register_forward_pre_hook(at_door, with_kwargs=True):
                hook.run(self.model, self.link, whole, ids, **self.encoder.inputs(request))
        except _EmbeddingsSuffice:
            return prompt
        if len(whole.calls) != self.layers or whole.hidden is None:
            raise RequestError("This model's images need layers that our engine does not run.")
        for mask in {id(call.mask): call.mask for call in whole.calls}.values():
            _check_foresight(mask, request.images.positions)
        prompt.kv, prompt.hidden = [call.kv for call in whole.calls], whole.hidden
        return prompt

    def _at_door(self, prompt: Prompt, ids: Tensor, module: Any, args: Any, kwargs: Any) -> None:
        self.encoder.confirm()
        others = dict(kwargs)
        embeddings, positions = others.pop("inputs_embeds", None), others.pop("position_ids", None)
        if positions is not None and positions.ndim == 3 and self._shifts is not None:
            prompt.positions = positions[:, 0]
        elif positions is not None and not (positions == torch.arange(len(ids)).to(ids)).all():
            raise RequestError("This model numbers an image's tokens in an unknown way.")
        leaves = tree_leaves((args, others))
        looks_ahead = any(x.visible.triu(1).any() for x in leaves if isinstance(x, Mask))
        if embeddings is None or looks_ahead or any(isinstance(x, Tensor) for x in leaves):
            return
        table, where = self.model.get_input_embeddings(), torch.from_numpy(prompt.where).to(ids)
        images = embeddings[0, where]
        merged = table(ids.index_fill(0, where, 0)).index_copy(0, where, images)
        if torch.equal(merged, embeddings[0]):
            prompt.embeddings = images
            raise _EmbeddingsSuffice


def _check_foresight(mask: Mask, images: list[list[int]]) -> None:
    """The prefix cache can allow a token to see later ones only within its own image."""
    ahead = mask.visible.triu(1)
    for places in images:
        ahead[places[0] : places[-1] + 1, places[0] : places[-1] + 1] = False
    if ahead.any():
        raise RequestError(
            "This model lets a prompt's tokens see later ones outside their image, "
            "which our engine cannot do."
        )
