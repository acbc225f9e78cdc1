"""A model whose requests may each choose an adapter."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from fleetwing.core.config.lora import LoraConfig
from fleetwing.core.errors import ConfigError, ModelError, RequestError
from fleetwing.core.peft import naming, read_folder
from fleetwing.core.request import Adapter, Request
from fleetwing.layers.batch import Batch
from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.linear import Linear
from fleetwing.layers.lora import MIN_RANK, AdaptedVocabulary, Choices, LoraProduct
from fleetwing.models.adapters.places import Places
from fleetwing.models.adapters.reader import MOST_DROPPED, Base, Loaded, Site, Table, read_adapter
from fleetwing.models.model import Model
from fleetwing.ops.attention import Layout
from fleetwing.ops.table import take_rows

# A hidden state carries its vocabulary's slot to `logits` in these columns, which keep it aligned.
TAG = 8
MERGED_ROWS = 4096  # At once, which bounds the float32 copies.


class Adapted(Model):
    def __init__(
        self, model: Model, config: LoraConfig, device: torch.device, rows: int, free_bytes: int
    ) -> None:
        super().__init__()
        vocabulary = next((m for m in model.modules() if isinstance(m, Vocabulary)), None)
        if vocabulary is None:
            raise ConfigError(
                "A model on the fallback path takes no adapters.", fix="Leave out --enable-lora."
            )
        self.model, self.config, self.choices = model, config, Choices()
        self.impl, self.dtype, self.max_length = model.impl, model.dtype, model.max_length
        self.cache_specs, self.capturable = model.cache_specs, model.capturable
        self.accepts_images, self.source = model.accepts_images, model.source
        self.image_bytes, self.overrun = model.image_bytes, model.overrun
        self.state_specs, self.host_ops = model.state_specs, model.host_ops
        self.vocab_size = model.vocab_size + config.spare_tokens
        self.hidden_size = model.hidden_size + TAG

        folders = {}
        for name, path in config.modules().items():
            with naming(name):
                folders[name] = read_folder(path)
        rank = config.max_lora_rank or max([MIN_RANK, *(f.rank for f in folders.values())])
        self.weight_bytes = model.weight_bytes + self._allocate(vocabulary, rank, "meta")
        if self.weight_bytes > free_bytes:
            raise ConfigError(
                f"With room for adapters the weights need {self.weight_bytes / 2**30:,.1f} GiB, "
                f"but {device} has {free_bytes / 2**30:,.1f} GiB to spare.",
                fix="Lower --max-loras, --max-lora-rank or --max-lora-vocabularies.",
            )
        self._allocate(vocabulary, rank, device)
        self._attach(vocabulary, rank)

        # For each row, its adapter's slot and its vocabulary's. For each of those, its size.
        self._slots = torch.zeros(2, rows + 1, dtype=torch.int32, device=device)
        self._sizes = self._slots.new_full((config.max_lora_vocabularies + 1,), model.vocab_size)
        first_uncertain = max(model.vocab_size - MOST_DROPPED, 0)
        self._uncertain = torch.arange(first_uncertain, self.vocab_size, device=device)
        self._adapters = Places(config.max_loras)
        self._vocabularies = Places(config.max_lora_vocabularies)
        self._host: OrderedDict[str, Loaded] = OrderedDict()  # The least recently used first.
        self._by_row: dict[int, Adapter] = {}
        for name, folder in folders.items():
            with naming(name):
                self._load(folder.adapter)

    def forward(self, batch: Batch) -> Tensor:
        # Every token goes through the last layer, so that all layers see the same slots.
        with self._choosing(batch.rows) as tags:
            hidden = self.model(replace(batch, keep=None))
        if batch.keep is not None:
            hidden, tags = take_rows(hidden, batch.keep), tags[batch.keep]
        return torch.cat([hidden, tags.to(hidden.dtype)[:, None].expand(-1, TAG)], dim=1)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.choices.vocabularies = slots = hidden[:, -1].int()
        try:
            self.model.logits(hidden[:, :-TAG].contiguous(), out)
        finally:
            self.choices.vocabularies = None
        if self.config.max_lora_vocabularies:
            beyond = self._uncertain >= self._sizes[slots][:, None]
            out[:, -len(self._uncertain) :].masked_fill_(beyond, -torch.inf)

    def rehearse_images(self, tokens: int) -> None:
        with self._choosing(self._slots.new_zeros(tokens)):
            self.model.rehearse_images(tokens)

    def started(self) -> None:
        self.model.started()

    def prepare(self, layout: Layout) -> dict[int, str]:
        return self.model.prepare(layout)

    def admit(self, row: int, request: Request) -> None:
        if adapter := request.adapter:
            try:
                self._place(row, adapter)
            except ModelError as error:
                raise RequestError(str(error), field="lora_request") from None
        if request.images:  # The model may run such a prompt whole, here and now.
            with self._choosing(self._slots.new_full((len(request.prompt),), row)):
                self.model.admit(row, request)
        else:
            self.model.admit(row, request)

    def release(self, row: int) -> None:
        if adapter := self._by_row.pop(row, None):
            self._slots[:, row].zero_()
            self._adapters.release(adapter.key)
            if adapter.own_vocabulary:
                self._vocabularies.release(adapter.key)
        self.model.release(row)

    def can_replay(self, layout: Layout) -> bool:
        return self.model.can_replay(layout)

    def weights_changed(self) -> None:
        """The vocabularies' slots may hold copies of the old ones."""
        for row, adapter in list(self._by_row.items()):
            if adapter.own_vocabulary:
                self.release(row)
        self._vocabularies.clear()
        self.model.weights_changed()

    @contextmanager
    def _choosing(self, rows: Tensor) -> Iterator[Tensor]:
        """Give each token its row's adapter. Yields the slots of their vocabularies."""
        choices = self.choices
        choices.adapters, choices.vocabularies = self._slots[0][rows], self._slots[1][rows]
        try:
            yield choices.vocabularies
        finally:
            choices.adapters = choices.vocabularies = None

    def _allocate(self, vocabulary: Vocabulary, rank: int, device: torch.device | str) -> int:
        config, like = self.config, torch.empty(0, dtype=self.dtype, device=device)
        self._products: dict[Linear, LoraProduct] = {}
        for layer in self.model.modules():
            if isinstance(layer, Linear) and layer is not vocabulary.head:
                product = LoraProduct(layer, self.choices, like, config.max_loras, rank)
                self._products[layer] = product
        room = (config.max_lora_vocabularies, self.vocab_size, self.model.hidden_size)
        size = self.model.vocab_size
        self._vocabulary = AdaptedVocabulary(vocabulary, self.choices, like, room, size)
        pairs = sum(product.a.nbytes + product.b.nbytes for product in self._products.values())
        return pairs + 2 * self._vocabulary.tables.nbytes

    def _attach(self, vocabulary: Vocabulary, rank: int) -> None:
        model, sites = self.model, {}
        for layer, product in self._products.items():
            layer.product = product
            for index, (name, part) in enumerate(layer.parts.items()):
                shape = [product.sizes[index], product.a.shape[2]]
                if part.shard:
                    shape[part.shard.dim] = part.shard.size
                sites[name] = Site(product, index, (shape[0], shape[1]), part.shard)
        if self.config.max_lora_vocabularies:
            for owner in list(model.modules()):
                if getattr(owner, "vocabulary", None) is vocabulary:
                    owner.vocabulary = self._vocabulary
        sizes = (model.vocab_size, model.hidden_size, self.config.spare_tokens)
        self._base = Base(sites, model.source.rename, self.dtype, rank, *vocabulary.names, *sizes)

    def _load(self, adapter: Adapter) -> Loaded:
        if adapter.key not in self._host:
            folder = read_folder(adapter.folder)
            if folder.adapter != adapter:
                raise ModelError(
                    f"The adapter in {adapter.folder} has changed.", fix="Load it anew."
                )
            if adapter.own_vocabulary and not self.config.max_lora_vocabularies:
                raise ModelError(
                    "The adapter changes the embedding or the output layer, and there is no room.",
                    fix="Raise --max-lora-vocabularies.",
                )
            loaded = read_adapter(folder, self._base)
            if loaded.tables:
                self._check_vocabulary(loaded)
            self._host[adapter.key] = loaded
            if len(self._host) > max(self.config.max_cpu_loras, self.config.max_loras):
                self._host.popitem(last=False)
        self._host.move_to_end(adapter.key)
        return self._host[adapter.key]

    def _check_vocabulary(self, loaded: Loaded) -> None:
        if self._vocabulary.base.head.bias is not None:
            raise ModelError(
                "An adapter cannot change the vocabulary of a model with logit biases."
            )
        others = [m.num_embeddings for m in self.model.modules() if isinstance(m, nn.Embedding)]
        if any(self.model.vocab_size <= size < loaded.vocab_size for size in others):
            raise ModelError("An adapter cannot add tokens to a model with several embeddings.")

    def _place(self, row: int, adapter: Adapter) -> None:
        """Copies are queued behind the steps in flight, so they may overwrite what those read."""
        key = adapter.key
        needs_pairs = key not in self._adapters
        needs_tables = adapter.own_vocabulary and key not in self._vocabularies
        loaded = self._load(adapter) if needs_pairs or needs_tables else None
        slot = self._adapters.take(key)
        self._by_row[row] = adapter
        self._slots[0, row].fill_(slot)
        if loaded and needs_pairs:
            for product in self._products.values():
                product.clear(slot)
            for site, a, b in loaded.pairs:
                site.product.fill(slot, site.part, a, b)
        if adapter.own_vocabulary:
            slot = self._vocabularies.take(key)
            self._slots[1, row].fill_(slot)
            if loaded and loaded.tables and needs_tables:
                room, size = self._vocabulary, loaded.vocab_size
                self._sizes[slot].fill_(size)
                self._merge(room.tables[slot - 1], loaded.tables[0], room.read_embedding, size)
                self._merge(room.heads[slot - 1], loaded.tables[1], room.read_head, size)

    def _merge(self, room: Tensor, table: Table, read: Callable[[Tensor], None], size: int) -> None:
        if table.whole is None:
            read(room[: self.model.vocab_size])
        else:
            room[:size].copy_(table.whole)
        if table.rows:
            indices, rows = (tensor.to(room.device) for tensor in table.rows)
            room[indices] = rows
        if table.delta:
            left, right = (tensor.to(room.device) for tensor in table.delta)
            for part, rows in zip(
                room[:size].split(MERGED_ROWS), left.split(MERGED_ROWS), strict=True
            ):
                part.copy_(torch.addmm(part.float(), rows, right))
