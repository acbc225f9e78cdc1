"""What the scheduler asks of a runner for one step, and what comes back."""

from dataclasses import dataclass, field

import numpy as np

from fleetwing.core.output import TokenLogprobs
from fleetwing.core.request import Request

FAULT = -1  # Stands for the token of a row whose logits allow no draw: NaN, +inf or all -inf.
UNKNOWN = -1  # Stands for a draft that a model will write on the device.
RUN = 32  # Slots are granted in runs this long, so that most decode steps need no new ones.


@dataclass(frozen=True)
class Admission:
    row: int
    request: Request
    tokens: np.ndarray  # The prompt and, after a preemption, the output so far.


@dataclass(frozen=True)
class Grant:
    """New entries for a row of the slot tables."""

    row: int
    first_page: int
    pages: np.ndarray  # [groups, pages]


@dataclass(frozen=True)
class Scoring:
    """Report logprobs for the prompt tokens that follow `count` of this step's tokens."""

    entry: int
    position: int  # Of the first of those tokens.
    count: int
    alternatives: int


@dataclass
class StepPlan:
    """Entry i computes counts[i] tokens of rows[i], from position starts[i] on.

    A plan never holds a sampled value: those feed back on the device. A draft is one more entry
    of one token, right after its row's last. It is right if that entry draws the same token.
    """

    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)  # The entries that end in a new token.
    # Entries whose first `length` tokens are the same, as (length, entries).
    shared: list[tuple[int, list[int]]] = field(default_factory=list)
    scorings: list[Scoring] = field(default_factory=list)
    released: list[int] = field(default_factory=list)  # Rows given up since the last plan.
    admissions: list[Admission] = field(default_factory=list)
    grants: list[Grant] = field(default_factory=list)
    drafts: dict[int, int] = field(default_factory=dict)  # Their tokens, by entry.
    # With recurrent layers: the state that each entry starts from (0 is the empty one), the slot
    # that gets its last, and by entry the (position, slot) of any that it saves on the way.
    sources: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    marks: dict[int, list[tuple[int, int]]] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    tokens: list[int]  # One for each sampled entry.
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)  # By entry, as is the next.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    refused: dict[int, str] = field(
        default_factory=dict
    )  # By row: why the model would not have it.
    drafts: dict[int, int] = field(default_factory=dict)  # Those that the plan left UNKNOWN.
