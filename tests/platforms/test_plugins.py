"""The example plugin, installed as a user would install it, and broken ones."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

from fleetwing.cli import app
from fleetwing.core.errors import ConfigError
from fleetwing.ops.catalog import references
from fleetwing.platforms import load_platform
from fleetwing.platforms.conformance.cases import CASES, CaseInputs
from fleetwing.platforms.conformance.check import check_ops
from tests import tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "blocked_platform"
SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "kv_cache_tokens": 256}
PROMPTS = [tiny.prompt(length, length) for length in (3, 19, 45)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    pip = sys.executable, "-m", "pip", "install", "--quiet", *offline
    subprocess.run([*pip, "--target", folder, EXAMPLE], check=True)
    return folder


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_a_model_runs_on_the_plugins_layout(installed, tmp_path, impl):
    model = tiny.build(tmp_path, "mixtral", num_local_experts=4)
    engine = model.engine(device="blocked", model_impl=impl, **SMALL)

    model.check(engine, PROMPTS, 6)

    assert engine.capacity.page_size == 16
    with pytest.raises(TypeError):
        references()["embed"](torch.tensor([1]), engine.executor.runner.model.vocabulary.table)


@pytest.mark.parametrize("device", ["cpu", "blocked"])
def test_gpt2_on_two_ranks(installed, device):
    model = tiny.Oracle("openai-community/gpt2")
    text = AutoTokenizer.from_pretrained(model.folder)("The capital of France is").input_ids
    boundaries = [0, 25151, 25152, 50255, 50256]  # Each rank has room for 25,152.
    engine = model.engine(device=device, tensor_parallel_size=2, **SMALL)
    try:
        model.check(engine, [text, boundaries], 4)
        (result,) = tiny.run(engine, [tiny.request(text, 1, logprobs=50257)])
    finally:
        engine.close()

    assert sorted(result.logprobs[0].top_ids) == list(range(50257))
    whole = sum(p.nbytes for p in model.model.parameters())
    assert [rank.weight_bytes / whole for rank in engine.executor.ranks] == pytest.approx(
        [0.5, 0.5], abs=0.01
    )


@pytest.mark.parametrize("device", ["cpu", "blocked"])
def test_doctor_checks_ops(installed, device):
    result = CliRunner().invoke(app, ["doctor", "--check-ops", "--device", device])

    assert result.exit_code == 0, result.output
    assert {line.split()[0] for line in result.output.splitlines()} > set(load_platform(device).ops)


def test_a_wrong_op_and_a_missing_one_are_found(installed):
    platform = load_platform("blocked")
    platform.ops = {**platform.ops, "scaled": lambda x, factor: x * factor * 1.1}
    del platform.ops["experts"]

    assert {v.op for v in check_ops(platform) if not v.ok} == {"scaled", "experts"}


def install(folder, monkeypatch, name, source):
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[fleetwing.platforms]\n{name} = {name}:Chip\n")
    monkeypatch.syspath_prepend(folder)


HEIR = """
from fleetwing.kernels.cuda import bind_kernels
from fleetwing.platforms.cpu import CpuPlatform

class Chip(CpuPlatform):
    def __init__(self, device):
        super().__init__("cpu")
        attend, self.calls = self.ops["attend"], []
        self.ops = {**self.ops, "attend_qkv": bind_kernels(None)["attend_qkv"]}
        self.ops["attend"] = lambda *args: self.calls.append(1) or attend(*args)
"""


def test_a_subclass_keeps_its_own_attention_and_inherits_no_promise(
    tiny_llama, tmp_path, monkeypatch
):
    install(tmp_path, monkeypatch, "heir", HEIR)
    engine = tiny_llama.engine(device="heir")

    tiny_llama.check(engine, PROMPTS[:1], 2)

    assert engine.executor.runner.platform.calls
    with pytest.raises(ConfigError, match="does not declare its attend batch-invariant"):
        tiny_llama.engine(device="heir", deterministic=True)


def test_every_op_has_a_case():
    assert CASES.keys() == references().keys()
    for case in CASES.values():
        assert case(CaseInputs(3, torch.float32, torch.device("cpu")))() is not None


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("driverless", "raise OSError('no driver')", "cannot be loaded: OSError: no driver"),
        ("unrelated", "Chip = str", "is not a fleetwing.platforms.Platform"),
        (
            "misspelt",
            "import fleetwing_blocked as b\nclass Chip(b.BlockedPlatform): ops = {'liner': print}",
            "ops that do not exist: liner",
        ),
        (
            "planner",
            "import fleetwing_blocked as b\n"
            "class Chip(b.BlockedPlatform): ops = {'plan_attention': print}",
            "replaces plan_attention but not attend",
        ),
    ],
)
def test_a_broken_plugin_is_named(installed, tmp_path, monkeypatch, name, source, complaint):
    install(tmp_path, monkeypatch, name, source)

    with pytest.raises(ConfigError, match=f"plugin for {name}.*{complaint}"):
        load_platform(name)
    with pytest.raises(ConfigError, match=f"no device 'tpu'. Use auto, cpu, cuda, .*{name}"):
        load_platform("tpu")
    assert load_platform("blocked").name == "blocked"
