"""One sequence to generate, as the engine sees it: tokens, with every default resolved."""

from typing import Self

import numpy as np
from msgspec import Struct


class Sampling(Struct, frozen=True):
    """Applied in this order: bias, penalties, masks, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # In [0, 2**63). The draw depends on it and on the position alone.
    repetition_penalty: float = 1.0  # Over prompt and output.
    frequency_penalty: float = 0.0  # Over output only, as is the presence penalty.
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}


class Array(Struct, frozen=True):
    """A NumPy array in a form that crosses processes."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(array.dtype.str, array.shape, array.tobytes())

    def numpy(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Images(Struct, frozen=True):
    """A request's pictures, after the model's processor."""

    inputs: dict[str, Array]  # The processor's outputs, less input_ids and attention_mask.
    digests: list[bytes]  # One for each picture, of its pixels and size.
    positions: list[list[int]]  # For each picture, where its placeholders stand in the prompt.


class Adapter(Struct, frozen=True):
    """A LoRA adapter's folder, as it was at one moment."""

    folder: str
    key: str  # Differs whenever the files do.
    own_vocabulary: bool  # It changes the embedding or the output layer.
    vocab_size: int | None  # Of the ones that it saved whole.


class Request(Struct, frozen=True):
    """The engine trusts a request: its ids are in the vocabulary, and it fits the context."""

    id: int
    prompt: list[int]
    max_tokens: int  # May be 0, to score the prompt. len(prompt) + max_tokens <= max_model_len.
    sampling: Sampling = Sampling()
    min_tokens: int = 0  # No stop id can be sampled before this many tokens.
    stop_ids: frozenset[int] = frozenset()  # End tokens included. The one that stops is output.
    logprobs: int | None = None  # How many alternatives to report beside each token's own.
    prompt_logprobs: int | None = None
    grammar: str | None = None  # In llguidance's form.
    images: Images | None = None
    cache_salt: str = ""
    adapter: Adapter | None = None
