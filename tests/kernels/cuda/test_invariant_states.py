"""With `invariant`, a recurrent layer's outputs and states do not depend on how tokens are cut."""

from dataclasses import replace

import pytest
import torch

from fleetwing.core.cache import StateSpec
from fleetwing.kernels.cuda import bind_kernels
from fleetwing.ops.delta import gated_delta
from fleetwing.ops.op import using
from fleetwing.ops.recurrent import RunsView, State, plan_runs
from tests.kernels.cuda.reference import TOLERANCE
from tests.mamba_cases import ConvCase, ScanCase
from tests.recurrence import MIXED, Case, runs_of, step

ON_GPU = torch.cuda.is_available()
SIXTEEN_BITS = torch.bfloat16 if ON_GPU else torch.float16
# A request's tokens in each step, and whether the step is a plain one: a token and its drafts.
CUTS = [(2, False), (1, True), (4, True), (19, False)]
CUTS += [(700, False), (1, False), (1, True), (65, False), (17, False)] * ON_GPU
TOKENS = sum(count for count, _ in CUTS)
WHOLE = [(TOKENS, 0, {-1: 7})]


@pytest.fixture
def invariant(gpu):
    if ON_GPU and not gpu.hopper:
        pytest.skip("the mode needs Hopper")
    return replace(gpu, invariant=True)


def delta_rule(device, dtype):
    """A layer, as its input rows, its states, and a function that runs one step."""
    shape = (16, 32, 128, 128, 4) if ON_GPU else (1, 1, 16, 16, 4)
    case = Case(StateSpec(*shape, str(dtype).removeprefix("torch.")), WHOLE, device)

    def call(rows, state, runs, padding, plain):
        x, gates = rows.split([case.x.shape[1], case.gates.shape[1]], dim=1)
        view = step(case.spec, runs, device, padding, plain)
        return gated_delta(x, gates, case.weights, State(*state), view)

    return case.stacked, case.state, call


def runs_view(device, dtype, *step):
    runs = runs_of(*step)
    plan = torch.from_numpy(plan_runs(runs, str(dtype).removeprefix("torch.")))
    return RunsView(plan.to(device), runs.max_runs, runs.plain)


def mamba(device, dtype):
    case = ScanCase(*((64, 64, 8, 128) if ON_GPU else (1, 16, 1, 16)), WHOLE, dtype, device)

    def call(rows, state, *step):
        x, case.steps = rows.split([case.x.shape[1], case.steps.shape[1]], dim=1)
        return case.call(x.contiguous(), *state, runs_view(device, dtype, *step))

    return torch.cat([case.x, case.steps], dim=1), [case.state], call


def convolution(device, dtype, gated=False):
    case = ConvCase(6144 if ON_GPU else 16, 4 - gated, gated, WHOLE, dtype, device)

    def call(rows, state, *step):
        return case.call(rows, *state, runs_view(device, dtype, *step))

    return case.x, [case.state], call


def gated_convolution(device, dtype):
    return convolution(device, dtype, gated=True)


def cuts_change_nothing(gpu, layer, dtype):
    """Whether a request's outputs and last state are the same in one step and in many."""
    rows, state, call = layer(gpu.device, dtype)
    with using(bind_kernels(gpu)):
        whole = call(rows, state, WHOLE, len(rows) - TOKENS, False)[:TOKENS]
        pieces, done, source = [], 0, 0
        for turn, (count, plain) in enumerate(CUTS):
            # The request follows another, and its next step resumes from a snapshot: what it
            # computes after that stands for rejected drafts, or for work lost to preemption.
            before, target = 1 + turn % 2 * (2 if plain or not ON_GPU else 40), 1 + turn // 2 % 2
            runs = [(before, 0, {-1: 5}), (count + 2, source, {count - 1: target, -1: 6})]
            own = torch.cat([rows[9 : 9 + before], rows[done : done + count], rows[: 2 + turn]])
            pieces.append(call(own, state, runs, turn, plain)[before : before + count])
            done, source = done + count, target
    assert whole.isfinite().all()
    same_states = all(torch.equal(part[source], part[7]) for part in state)
    return torch.equal(torch.cat(pieces), whole) and same_states


@pytest.mark.parametrize("layer", [delta_rule, mamba, convolution, gated_convolution])
def test_cuts_change_nothing(invariant, layer):
    assert cuts_change_nothing(invariant, layer, SIXTEEN_BITS)


@pytest.mark.skipif(not ON_GPU, reason="too slow to interpret")
@pytest.mark.parametrize("layer", [delta_rule, mamba])
def test_without_the_mode_they_do(invariant, layer):
    assert not cuts_change_nothing(replace(invariant, invariant=False), layer, SIXTEEN_BITS)


# Snapshots that come early, or overwrite their source, and a run that is long for Mamba-2's plan.
RUNS = MIXED if ON_GPU else [(3, 4, {0: 4, 1: 5, 2: 6}), (18, 7, {1: 7, -1: 9}), (1, 0, {0: 1})]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, about NaN in padding.
@pytest.mark.parametrize("shape", [(16, 32, 128, 128, 4) if ON_GPU else (1, 2, 24, 20, 4)])
def test_the_delta_rule_is_right(invariant, shape):
    case = Case(StateSpec(*shape, str(SIXTEEN_BITS).removeprefix("torch.")), RUNS, invariant.device)

    case.check(bind_kernels(invariant), TOLERANCE[SIXTEEN_BITS])


@pytest.mark.parametrize("shape", [(64, 64, 8, 128) if ON_GPU else (2, 24, 2, 40)])
def test_the_selective_scan_is_right(invariant, shape):
    case = ScanCase(*shape, RUNS, SIXTEEN_BITS, invariant.device, limits=(0.2, 1.5))

    case.check(bind_kernels(invariant), TOLERANCE[SIXTEEN_BITS])
