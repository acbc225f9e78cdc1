"""The native decoder, with images. Only a step that holds an image's tokens runs uncaptured."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.request import Request
from fleetwing.layers.attention import Attention
from fleetwing.layers.batch import Batch
from fleetwing.layers.weights import Weights
from fleetwing.models.decoder import Decoder, DecoderStage
from fleetwing.models.spec import DecoderSpec
from fleetwing.models.vision.encodings import CACHE_BYTES
from fleetwing.models.vision.pictures import Part, Pictures, Reach
from fleetwing.models.vision.spec import VisionSpec
from fleetwing.models.vision.tower import Tower
from fleetwing.ops.attention import Layout
from fleetwing.ops.images import Span, shifted


class SeeingDecoder(Decoder):
    accepts_images = True

    def __init__(
        self, weights: Weights, spec: DecoderSpec, max_length: int, vision: VisionSpec
    ) -> None:
        super().__init__(weights, spec, max_length)
        self.vision, self._reach = vision, Reach()
        tower = Tower(weights, vision) if weights.mesh.first else None
        self.pictures = Pictures(vision, tower, weights.device)
        self.weight_bytes = weights.device_bytes
        self.overrun = vision.most_tokens if vision.both_ways else 0
        if tower:
            itemsize = weights.dtype.itemsize
            # Without a grid, the processor pads each image to the largest.
            tokens = min(vision.most_tokens, max_length) if vision.sections else vision.most_tokens
            held = 2 * tokens * spec.hidden_size * itemsize  # A step may end one and begin one.
            self.image_bytes = vision.activations(tokens, itemsize) + held + CACHE_BYTES
        else:
            for name in vision.shapes:
                weights.leave(name)
        aliases = np.zeros(max(vision.aliases, default=-1) + 2, np.int32)
        for token, other in vision.aliases.items():
            aliases[token] = other - token
        self._aliases = torch.from_numpy(aliases).to(weights.device)

    def started(self) -> None:
        if self.pictures.tower:
            self.pictures.tower.import_code()

    def admit(self, row: int, request: Request) -> None:
        if request.images:
            self.pictures.admit(row, request)

    def release(self, row: int) -> None:
        self.pictures.release(row)

    def weights_changed(self) -> None:
        if self.pictures.tower:
            self.pictures.tower.recent.clear()

    def prepare(self, layout: Layout) -> dict[int, str]:
        self._reach, refused = self.pictures.reach(layout)
        return refused

    def can_replay(self, layout: Layout) -> bool:
        return not self._reach.parts

    def forward(self, batch: Batch) -> Tensor:
        vision, parts = self.vision, self._reach.parts
        if vision.aliases:
            batch = replace(batch, ids=shifted(batch.ids, batch.ids, self._aliases))
        if vision.sections:
            positions = shifted(batch.positions, batch.rows, self.pictures.shifts)
            batch = replace(batch, positions=positions)
            if parts:
                batch = self._on_grids(batch)
        if vision.both_ways and parts:
            batch = replace(batch, images=[self._span(part) for part in parts])
        try:
            return super().forward(batch)
        finally:
            self._reach = Reach()

    def embed(self, batch: Batch) -> Tensor:
        x = super().embed(batch)
        for image, _, own, step in self._reach.parts if self.pictures.tower else ():
            # NaN fails the request, even where this rank's refusal does not reach the engine.
            x[step] = torch.nan if image.embeddings is None else image.embeddings[own]
        return x

    def _span(self, part: Part) -> Span:
        image, row, own, step = part
        assert own == slice(0, image.pixels.tokens), "the scheduler keeps such an image whole"
        return Span(row, image.first, image.end, step.start, self.vision.everywhere)

    def _on_grids(self, batch: Batch) -> Batch:
        """Give each token a row of angles of its own, in which each frequency follows one axis."""
        layers = (layer for layer in self.modules() if isinstance(layer, Attention))
        table = next((layer.rope for layer in layers), None)
        if table is None:  # A stage of recurrent layers alone.
            return batch
        for tokens, move in self._reach.moves:
            batch.positions[tokens] += move
        rope = table[batch.positions]
        frequency = np.arange(table.shape[1]) % (table.shape[1] // 2)  # Cosines, then sines.
        turn, sections = frequency % 3, np.array(self.vision.sections)
        axis = np.where(frequency < 3 * sections[turn], turn, 0)
        for image, _, own, step in self._reach.parts:
            cells = np.stack(np.unravel_index(range(own.start, own.stop), image.pixels.grid), 1)
            positions = torch.from_numpy(cells[:, axis] + image.first + image.shift)
            rope[step] = table.gather(0, positions.to(table.device))
        index = torch.arange(len(rope), dtype=torch.int32, device=rope.device)
        return replace(batch, positions=index, rope=rope)


class SeeingStage(SeeingDecoder, DecoderStage):
    """One stage of a pipeline. The first has the tower."""
