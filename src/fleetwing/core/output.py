"""What the engine reports: about itself once, and about its requests after each step."""

from typing import Literal

from msgspec import Struct


class EngineInfo(Struct, frozen=True):
    model_impl: str  # native, transformers or fallback
    world_size: int
    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int
    accepts_images: bool = False


class Stats(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    slots_in_use: int = 0  # Held by requests; slots that only the prefix cache holds don't count.
    slots_total: int = 0
    # Totals since the start.
    preemptions: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    drafts: int = 0  # Times that a request's step had drafted tokens.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """From the model's own distribution, before bias, penalties, masks and temperature."""

    logprob: float
    rank: int  # 1 is the likeliest.
    top_ids: list[int]
    top_logprobs: list[float]


class Finish(Struct, frozen=True, array_like=True):
    reason: Literal["stop", "length", "error"]
    message: str = ""  # Why, if the reason is an error.
    bad_request: bool = False  # The error lies in the request, not in the engine.


class StepOutput(Struct):
    """Keys and `ids` are request ids. Read the fields in the order in which they stand."""

    started: dict[int, int] = {}  # First scheduled: prompt tokens found in the prefix cache.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}  # The next ones, from position 1 on.
    ids: list[int] = []  # ids[i] generated tokens[i]. With drafts, an id may come several times.
    tokens: list[int] = []
    logprobs: dict[int, list[TokenLogprobs]] = {}  # One for each of the request's new tokens.
    finished: dict[int, Finish] = {}  # Aborted requests get no entry.

    def __bool__(self) -> bool:
        return bool(self.ids or self.started or self.prompt_logprobs or self.finished)
