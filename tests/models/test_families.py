"""Each native family computes what Transformers does, from configs as people have them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fleetwing import ModelError
from tests import tiny
from tests.tiny import prompt

IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}
GEMMA = {"sliding_window": 9, "query_pre_attn_scalar": 24}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
LONG_PHI = IDS | {"original_max_position_embeddings": 64, "rope_parameters": LONGROPE}
FAMILIES = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 9}),
    ("mistral", {"sliding_window": None}),
    ("mixtral", {"num_local_experts": 4}),
    ("qwen2", WINDOWS),
    ("qwen3", {"head_dim": 32}),
    ("qwen2_moe", EXPERTS | WINDOWS | {"shared_expert_intermediate_size": 48}),
    ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    ("gemma3_text", GEMMA | {"sliding_window_pattern": 2}),
    ("phi3", IDS | {"sliding_window": 9, "partial_rotary_factor": 0.5}),
    ("phi3", LONG_PHI),
    ("gpt2", IDS | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80}),
    ("gpt2", IDS | {"scale_attn_weights": False, "tie_word_embeddings": False}),
]
TRAINED = {"original_max_position_embeddings": 32}
SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | TRAINED,
    {"rope_type": "yarn", "factor": 32.0} | TRAINED,
    {"rope_type": "yarn", "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}
    | TRAINED,
]


def check(model, impl="native", **options):
    engine = model.engine(max_num_batched_tokens=16, **options)
    assert engine.info.model_impl == impl
    model.check(engine, [prompt(3), prompt(41, 1)], 6)
    return engine


def rewrite(model, change):
    """The same weights under another config.json, as Transformers reads that."""
    path = model.folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    return tiny.Oracle(model.folder)


@pytest.mark.parametrize(("model_type", "changes"), FAMILIES, ids=[name for name, _ in FAMILIES])
def test_a_family_matches_transformers(tmp_path, model_type, changes):
    check(tiny.build(tmp_path, model_type, **changes))


@pytest.mark.parametrize("model_type", sorted({name for name, _ in FAMILIES}))
def test_what_a_config_leaves_out_is_transformers_default(tmp_path, model_type):
    sizes = {"num_local_experts": 4, "shared_expert_intermediate_size": 48, **EXPERTS}
    sizes = sizes if "moe" in model_type or model_type == "mixtral" else {}
    kept = {"model_type", "n_embd", "n_head", "n_layer", *IDS, *sizes, *tiny.SIZES}
    model = tiny.build(tmp_path, model_type, **IDS | sizes | {"num_hidden_layers": 6})
    kept -= {"max_position_embeddings"}

    model = rewrite(model, lambda config: {k: v for k, v in config.items() if k in kept})

    check(model, kv_cache_tokens=512)


@pytest.mark.parametrize("impl", ["native", "transformers"])
@pytest.mark.parametrize("scaling", SCALINGS, ids=[s["rope_type"] for s in SCALINGS])
def test_rope_scalings(tmp_path, scaling, impl):
    model = tiny.build(tmp_path, rope_parameters=scaling | {"rope_theta": 500.0})

    check(model, impl, model_impl=impl)


def test_gemma3_with_the_keys_of_its_first_release(tmp_path):
    old = {
        "rope_theta": 5e4,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
    }
    dropped = ("rope_parameters", "layer_types", "_sliding_window_pattern")
    model = tiny.build(tmp_path, "gemma3_text", **GEMMA)

    check(rewrite(model, lambda c: {k: v for k, v in c.items() if k not in dropped} | old))


@pytest.mark.parametrize("impl", ["native", "transformers"])
@pytest.mark.parametrize("width", ["n_embd", "n_embed"])
def test_old_keys_and_no_count_of_kv_heads(tmp_path, impl, width):
    model = tiny.build(tmp_path, num_key_value_heads=4)
    names = {"hidden_size": width, "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    config = json.loads((tmp_path / "config.json").read_text())
    del config["num_key_value_heads"]
    (tmp_path / "config.json").write_text(json.dumps({names.get(k, k): config[k] for k in config}))

    check(model, impl, model_impl=impl)


def test_windowed_layers_give_their_slots_back(tmp_path):
    model = tiny.build(tmp_path, "mistral", sliding_window=9)
    engine = model.engine(max_num_batched_tokens=16, enable_prefix_caching=False)
    engine.add(tiny.request(prompt(200), 50))

    held = []
    while engine.busy:
        engine.step()
        held.append(engine.stats.slots_in_use)

    assert 0 < max(held) < 64


def test_longrope_is_batched_within_its_first_context_and_exact_beyond_it(tmp_path):
    model = tiny.build(tmp_path, "phi3", **LONG_PHI)
    assert check(model).info.max_model_len == 64
    assert check(model, "transformers", model_impl="transformers").info.max_model_len == 64

    engine = model.engine(max_model_len=128)
    (result,) = tiny.run(engine, [tiny.request(prompt(61), 8)])

    assert engine.info.model_impl == "fallback"
    for done, score in enumerate(result.logprobs):
        best = model.logits(prompt(61) + result.tokens[:done])[-1].log_softmax(-1).max()
        assert score.logprob == pytest.approx(float(best), abs=tiny.TOLERANCE)


def test_what_a_family_cannot_honour_passes_to_transformers_code(tmp_path, log):
    model = tiny.build(tmp_path, hidden_act="relu2")

    check(model, "transformers")

    assert "Model path: transformers. The native decoder has no activation 'relu2'" in log.text
    with pytest.raises(ModelError, match="no activation 'relu2'"):
        model.engine(model_impl="native")


def test_the_native_engine_imports_neither_transformers_nor_the_compiler(tiny_llama):
    code = (
        "import sys; from fleetwing.core.config import Config; "
        "from fleetwing.engine.engine import Engine; "
        "Engine(Config.from_options(sys.argv[1], skip_tokenizer_init=True, enforce_eager=True)); "
        "sys.exit('transformers' in sys.modules or 'torch._dynamo' in sys.modules)"
    )

    subprocess.run([sys.executable, "-c", code, tiny_llama.folder], check=True)


GUIDE = Path(__file__).parents[2] / "docs" / "adding-a-model.md"


def test_another_package_adds_the_family_that_the_docs_show(tmp_path, monkeypatch):
    record = tmp_path / "site" / "my_models-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: my-models\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        "[fleetwing.models]\ngranite = my_models:granite\nolmo = my_models:absent\n"
    )
    (record.parent / "my_models.py").write_text(
        GUIDE.read_text().split("```")[1].removeprefix("python")
    )
    monkeypatch.syspath_prepend(record.parent)
    model = tiny.build(
        tmp_path / "model", "granite", attention_multiplier=0.4, embedding_multiplier=3.0
    )

    check(model)

    with pytest.raises(ModelError, match="my_models:absent, cannot be loaded"):
        model.engine(hf_overrides={"model_type": "olmo"})
