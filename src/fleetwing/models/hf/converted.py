"""A Transformers model on our engine: batched, with our KV cache."""

import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec
from fleetwing.core.request import Request
from fleetwing.layers.batch import Batch
from fleetwing.models.hf import hook
from fleetwing.models.hf.convert import Conversion
from fleetwing.models.hf.encoder import ImageEncoder
from fleetwing.models.hf.passes import PagedPass, Unconvertible, WholePass
from fleetwing.models.hf.pictures import Pictures
from fleetwing.models.hf.probes import CAP_PROBE, logit_curve
from fleetwing.models.hf.rehearsal import Rehearsal
from fleetwing.models.hf.watch import watching
from fleetwing.models.model import Model
from fleetwing.ops.attention import Layout
from fleetwing.ops.cache import empty_cache
from fleetwing.ops.op import REFERENCES, using
from fleetwing.ops.pointwise import cap_logits
from fleetwing.ops.rope import store_kv
from fleetwing.ops.table import take_rows

HARMLESS = {"position_ids", "cache_position"}  # Handed to attention by many, for flash kernels.


class Converted(Model):
    impl = "transformers"

    def __init__(self, conversion: Conversion, max_length: int) -> None:
        """The weights must be loaded: the model is run, to see what its layers keep."""
        super().__init__()
        weights = conversion.weights
        self.model, self.link = conversion.model, conversion.link
        self.vocabulary = conversion.vocabulary
        self.dtype, self.device = weights.dtype, weights.device
        self.weight_bytes, self.offload = weights.device_bytes, weights.offload
        self._references = self.offload.around(REFERENCES) if self.offload else REFERENCES
        self.vocab_size, self.hidden_size = self.model.get_input_embeddings().weight.shape
        self.max_length = max_length
        with using(self._references):
            self._survey()
        encoder = ImageEncoder.of(self.model, self.dtype, self.device)
        self.accepts_images = encoder is not None
        self.pictures = encoder and Pictures(encoder, self.link, len(self.cache_specs))

    def forward(self, batch: Batch) -> Tensor:
        current = PagedPass(batch)
        positions = batch.positions.long()[None]
        if self.pictures:
            positions = self.pictures.prepare(current, positions)
        hook.run(self.model, self.link, current, batch.ids.long(), position_ids=positions)
        hidden = current.hidden
        assert hidden is not None and current.layer == len(batch.caches)
        if self.pictures:
            self.pictures.finish(batch, hidden)
        return hidden if batch.keep is None else take_rows(hidden, batch.keep)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.vocabulary.head(hidden, out=out)
        if self._curve != (1, 0):
            cap_logits(out, *self._curve)

    def rehearse_images(self, tokens: int) -> None:
        if not self.pictures:
            return
        whole = WholePass(tokens, self.device)
        index = whole.index.long()
        hook.run(self.model, self.link, whole, torch.full_like(index, 3), position_ids=index[None])
        for spec, call in dict(zip(self.cache_specs, whole.calls, strict=True)).items():
            cache = empty_cache(spec, tokens, self.dtype, self.device)
            store_kv(call.kv[:, :, 0], call.kv[:, :, 1], cache, whole.index)

    def admit(self, row: int, request: Request) -> None:
        if self.pictures and request.images:
            self.pictures.admit(row, request)

    def release(self, row: int) -> None:
        if self.pictures:
            self.pictures.release(row)

    def weights_changed(self) -> None:
        if self.pictures:
            self.pictures.encoder.recent.clear()

    def can_replay(self, layout: Layout) -> bool:
        return not (self.pictures and self.pictures.spans(layout))

    def host_syncs(self) -> set[str]:
        """The operations in a step that a CUDA graph could not replay."""
        batch = Rehearsal(self, 1, 4).batch([(0, 0, [3, 4, 5])], captured=True)
        with watching(self._references) as watch:
            self(batch)
        return watch.syncs

    def _survey(self) -> None:
        index = torch.arange(3, device=self.device)
        whole = WholePass(len(index), self.device)
        whole.logits = CAP_PROBE.to(self.device)[None, None]
        answer = hook.run(self.model, self.link, whole, index + 3, position_ids=index[None])
        if not whole.calls:
            raise Unconvertible("it does not use Transformers' attention interface")
        if extras := sorted(whole.extras - HARMLESS):
            raise Unconvertible(f"its attention takes {' and '.join(extras)}")
        if any(call.scoring.sinks is not None for call in whole.calls):
            self.host_ops = frozenset({"attend_or_sink"})
        self._curve = logit_curve(answer.logits)
        masks = {id(call.mask): call.mask for call in whole.calls}
        windows = {key: mask.window(max(self.max_length, 4)) for key, mask in masks.items()}
        self.cache_specs = [
            CacheSpec(
                call.heads,
                call.kv.shape[1],
                call.kv.shape[3],
                str(call.kv.dtype).removeprefix("torch."),
                windows[id(call.mask)],
            )
            for call in whole.calls
        ]
