"""Lets a step be queued while the drafts of the step before are still being verified.

The host plans it as if none of those drafts were accepted. It also lists *corrections*: the cells
of the step's inputs that depend on how many are, each with its value for every outcome. The device
counts the accepted drafts, and writes the values that apply.

A plan's format is its platform's own, so each planner has an op that finds its corrections.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec
from fleetwing.core.config.speculation import MAX_DRAFTS
from fleetwing.ops.attention import Layout
from fleetwing.ops.latent_attention import LatentShape
from fleetwing.ops.op import Kernels, op, package_of

COMPARE = -1  # In place of a forced count of accepted drafts.


class Corrections(NamedTuple):
    """Cells of an array that depend on how many drafts of a request are accepted."""

    cells: np.ndarray  # [n]: indices into the array.
    rows: np.ndarray  # [n]: each cell's request.
    values: np.ndarray  # [n, outcomes]: its value if 0, 1, 2 and so on are accepted.


def advancing(array: np.ndarray, cells: np.ndarray, rows: np.ndarray, outcomes: int) -> Corrections:
    """For cells that hold positions, and so grow by one with each accepted draft."""
    return Corrections(cells, rows, array[cells, None] + np.arange(outcomes))


def same_source(kernels: Kernels, *ops: str) -> bool:
    """Whether these ops all run their references, or all have kernels from one package.

    A platform that replaces a planner may have inherited the corrections for another's format.
    """
    return len({package_of(kernels[name]) if name in kernels else None for name in ops}) == 1


@op
def count_accepted(drafts: Tensor, sampled: Tensor, chains: Tensor, accepted: Tensor) -> None:
    """accepted[row] = how many of the row's drafts, from the first on, are the tokens sampled.

    `chains` is [n, 5]: (row, its first index in `drafts`, that in `sampled`, count of drafts,
    COMPARE or the result to give instead). A count is at most MAX_DRAFTS. All are int32.
    """
    rows, first_drafts, first_sampled, counts, forced = chains[:, :, None].unbind(1)
    depths = torch.arange(MAX_DRAFTS, device=chains.device)
    within = depths.minimum(counts - 1)
    right = (drafts[first_drafts + within] == sampled[first_sampled + within]) & (depths < counts)
    found = right.cumprod(1).sum(1, keepdim=True, dtype=torch.int32)
    accepted[rows] = torch.where(forced == COMPARE, found, forced)


@op
def apply_corrections(array: Tensor, corrections: Tensor, accepted: Tensor) -> None:
    """array[cell] = values[accepted[row]], for each (cell, row, *values) of `corrections`.

    That is [n, 2 + outcomes] and contiguous, and no cell repeats. All are int32.
    """
    outcomes = accepted[corrections[:, 1:2]].long()
    array[corrections[:, :1]] = corrections[:, 2:].gather(1, outcomes)


@op
def attention_corrections(
    plan: np.ndarray, layout: Layout, spec: CacheSpec, outcomes: int
) -> Corrections:
    """Those of `plan_attention`'s result, for at least every entry of one token."""
    return advancing(plan, 4 * np.arange(len(layout.rows)) + 1, layout.rows, outcomes)


@op
def latent_corrections(
    plan: np.ndarray, layout: Layout, shape: LatentShape, dtype: torch.dtype, outcomes: int
) -> Corrections:
    """Those of `plan_latent`'s result, for at least every entry of one token."""
    return advancing(plan, 4 * np.arange(len(layout.rows)) + 1, layout.rows, outcomes)


@op
def find_state_sources(plan: np.ndarray, max_runs: int, offsets: np.ndarray) -> np.ndarray:
    """Where a result of `plan_recurrence` or `plan_runs` holds the sources of some runs.

    Those runs begin at `offsets`, and each is one token and its drafts.
    """
    runs = plan[: 3 * max_runs].reshape(-1, 3)
    return 3 * np.searchsorted(runs[runs[:, 1] > 0, 0], offsets) + 2


@op
def shares_draft_keys(spec: CacheSpec, lengths: np.ndarray, counts: np.ndarray) -> bool:
    """Whether `attend` gains if each request's context is listed as a prefix that its drafts share.

    Request i has counts[i] one-token entries after lengths[i] keys. The step is then not `plain`.
    """
    return False
