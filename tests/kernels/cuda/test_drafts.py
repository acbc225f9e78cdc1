"""The device's count of accepted drafts, and the plans that it corrects."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from fleetwing.core.cache import CacheSpec
from fleetwing.core.step import StepPlan
from fleetwing.kernels.cuda import bind_kernels
from fleetwing.kernels.cuda.attention import invariant_plan
from fleetwing.kernels.cuda.attention.plan import FIELDS, plan_sizes
from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.kernels.cuda.latent import invariant_plan as latent_plan
from fleetwing.ops.op import using
from fleetwing.platforms import Platform, Tuning
from fleetwing.platforms.conformance import drafts
from fleetwing.platforms.conformance.inputs import CaseInputs
from fleetwing.runner.inputs import StepShape, lay_out
from tests import hybrids, latent, tiny
from tests.engine.test_drafts import MTP, draft_model
from tests.engine.test_overlapped_drafts import Steering
from tests.kernels.cuda.test_compile import without_gpu
from tests.tiny import assert_same, prompt, request, run

H100 = DeviceInfo(torch.device("cpu"), 132, 232_448, hopper=True)
LLAMA_8B = CacheSpec(32, 8, 128, "bfloat16")
QUICK = "count_accepted", "apply_corrections", "find_state_sources"
PLANNED = """plan_attention attend attend_gated attention_corrections plan_latent attend_latent
pick_keys latent_corrections plan_recurrence gated_delta plan_runs causal_conv find_state_sources
count_accepted apply_corrections shares_draft_keys"""


class PlannedKernels(Platform):
    """The CUDA kernels that read a plan or correct one. The other ops run their references."""

    name, tuning = "planned", Tuning(4, 256, depth=2)

    def __init__(self, gpu):
        kernels = bind_kernels(gpu)
        self.device, self.ops = gpu.device, {name: kernels[name] for name in PLANNED.split()}

    def describe(self):
        return self.name

    def memory(self):
        return 2**32, 2**32

    def warm_up(self, steps):
        """The interpreter compiles nothing."""


@pytest.mark.parametrize("op", drafts.CASES)
def test_each_op_conforms(gpu, op):
    def results(kernels):
        with using(kernels):
            call = drafts.CASES[op](CaseInputs(48 if op in QUICK else 5, torch.float32, gpu.device))
            return [x for x in tree_leaves(call()) if x is not None]

    torch.testing.assert_close(results(bind_kernels(gpu)), results({}), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for the GPU at hand")
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability):
    compiled = without_gpu("compile_cases", capability, "count_accepted", ["apply_corrections"])

    assert compiled.split() == ["_count_accepted", "_apply_corrections"]


@pytest.mark.parametrize("window", [None, 5, 700])
@pytest.mark.parametrize("rows", [1, 3, 60])
def test_corrected_splits_cover_just_the_keys_that_each_token_sees(window, rows):
    rng, kernels = np.random.default_rng(rows), bind_kernels(H100)
    spec = CacheSpec(32, 8, 128, "bfloat16", window)
    for trial in range(20):
        starts = rng.integers(1, rng.choice([20, 900, 9000]), rows)
        accepted, plain = rng.integers(0, 17, rows), trial % 2 == 0
        step = StepPlan(np.repeat(range(rows), 2).tolist(), query_lens=[1] * 2 * rows)
        step.num_computed_tokens = (starts[:, None] + [0, 1]).ravel().tolist()
        step.shared_prefixes = [(int(n), [2 * r, 2 * r + 1]) for r, n in enumerate(starts)]
        step.shared_prefixes *= not plain
        layout = lay_out(step, StepShape(128, plain), 128)
        plan = kernels["plan_attention"](layout, spec)

        found = kernels["attention_corrections"](plan, layout, spec, 17)
        plan[found.cells] = found.values[range(len(found.cells)), accepted[found.rows]]

        splits = plan[: FIELDS * plan_sizes(H100, spec, 128, 128, plain).kv_splits].reshape(
            -1, FIELDS
        )
        for token, row in enumerate(step.rows):
            own = splits[(splits[:, 0] == token) & (splits[:, 3] > 0)]
            firsts, ends = own[np.argsort(own[:, 4]), 2:4].T
            end = step.num_computed_tokens[token] + 1 + accepted[row]
            first = max(end - window, 0) if window else 0 if plain else starts[row]
            assert [*firsts, end] == [first, *ends] and (firsts < ends).all()


@pytest.mark.parametrize(
    ("lengths", "shares"),
    [
        ([1000] * 32, True),
        ([60_000], True),
        ([100] * 32, False),
        ([2000], False),  # Too little to save.
        ([30_000] + [500] * 31, False),  # One SM would have all of the long context.
    ],
)
def test_drafts_share_their_keys_only_where_that_is_less_work(lengths, shares):
    sizes = np.array(lengths), np.full(len(lengths), 4)

    assert bind_kernels(H100)["shares_draft_keys"](LLAMA_8B, *sizes) == shares


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs whole engines")
@pytest.mark.parametrize("name", ["windowed", "tiled", "sparse", "invariant", "invariant latent"])
def test_the_loop_overlaps_drafts_with_these_kernels(gpu, tmp_path, monkeypatch, name):
    monkeypatch.setattr(invariant_plan, "SEGMENT", 64)  # So that accepted drafts cross a cut.
    monkeypatch.setattr(latent_plan, "FEWEST_KEYS", 64)
    gpu = replace(gpu, invariant=name.startswith("invariant"))
    platform, one = PlannedKernels(gpu), {"num_hidden_layers": 1, "num_key_value_heads": 1}
    if name in ("windowed", "invariant"):
        drafting = draft_model(model := tiny.build(tmp_path, "mistral", sliding_window=72, **one))
    elif name == "tiled":
        layers = {"layer_types": hybrids.DELTA["layer_types"][:2], "num_hidden_layers": 2}
        model, drafting = hybrids.build_with_head(tmp_path, **one | layers), MTP
        platform.ops["shares_draft_keys"] = lambda *_: True
    else:
        model = latent.build(tmp_path, "deepseek_v32", num_hidden_layers=1, index_topk=72)
        drafting = draft_model(tiny.build(tmp_path / "draft", **one))
    asked = [request(prompt(length, length), 18) for length in (3, 62)]
    expected = run(model.engine(), asked)
    engine = model.engine(platform, speculative_config=drafting, max_model_len=96)
    steering = Steering(engine, asked, expected)

    assert_same(run(engine, asked), expected)

    assert len({accepted for _, accepted in steering.outcomes}) > 2
