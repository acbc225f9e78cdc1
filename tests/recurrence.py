"""Steps of recurrent layers, for tests."""

import numpy as np
import torch

from fleetwing.ops.recurrent import Runs, StateView, empty_state, plan_recurrence


def step(spec, runs, device="cpu", padding=0, plain=False, max_runs=None):
    """A view for `runs`, each of which is (count, source, {token: slot}), with the ops in use."""
    counts = np.array([count for count, _, _ in runs], np.int32)
    offsets, tokens = counts.cumsum(dtype=np.int32) - counts, int(counts.sum()) + padding
    saves = np.zeros(tokens, np.int32)
    for offset, (count, _, slots) in zip(offsets, runs, strict=True):
        for token, slot in slots.items():
            saves[offset + token % count] = slot
    sources = np.array([source for _, source, _ in runs], np.int32)
    max_runs = max_runs or min(len(runs) + padding, tokens)
    plan = plan_recurrence(Runs(offsets, counts, sources, saves, tokens, max_runs, plain), spec)
    return StateView(spec, torch.from_numpy(plan).to(device), max_runs, plain)


def unwritten_state(spec, slots, device="cpu"):
    state = empty_state(spec, slots, torch.device(device))
    for part in state:
        part.fill_(torch.nan)
    return state
