"""A checkpoint's MTP head matches one built from Transformers' modules."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fleetwing import ConfigError, ModelError
from fleetwing.core.config import Config
from fleetwing.layers.batch import Batch
from fleetwing.layers.quant.at_load import QuantSupport
from fleetwing.models import mtp
from fleetwing.models.description import describe_model
from fleetwing.models.loader import load_model
from fleetwing.ops.attention import CacheView, Layout, plan_attention
from fleetwing.ops.cache import empty_cache
from tests import hybrids, tiny
from tests.models import routed_models

CPU = torch.device("cpu")


def load(folder, mtp_head=True, **options):
    config = Config.from_options(folder, dtype="float32", **options).model
    return load_model(describe_model(config, mtp_head=mtp_head), CPU, 2**30)


def predict(mtp_head, next_ids, target_hidden_states):
    (spec,), count = mtp_head.cache_specs, len(next_ids)
    first, places = np.zeros(1, np.int32), torch.arange(count, dtype=torch.int32)
    layout = Layout(first, first, first + count, first, [], count, 1, False)
    plan = torch.from_numpy(plan_attention(layout, spec))
    view = CacheView(spec, places[None], places, plan, 1, False)
    caches = [(empty_cache(spec, count, torch.float32, CPU), view)]
    batch = Batch(
        torch.tensor(next_ids), places, 0 * places, caches, None, layout, (), target_hidden_states
    )
    hidden, logits = mtp_head(batch), torch.empty(count, tiny.VOCAB)
    mtp_head.logits(hidden, logits)
    return mtp_head.hidden_states_for_mtp(hidden), logits


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
@torch.no_grad()
def test_the_head_matches_one_made_of_transformers_modules(tmp_path, name):
    oracle, tokens = hybrids.build_with_head(tmp_path, name), tiny.prompt(20)
    model, last = load(tmp_path), []
    oracle.model.model.norm.register_forward_hook(lambda _, x, y: last.extend([x[0][0], y[0]]))
    oracle.logits(tokens[:-1])

    got = predict(model.mtp_head, tokens[1:], model.hidden_states_for_mtp(last[0]))

    torch.testing.assert_close(got, oracle.head(tokens[1:], last[1]), atol=1e-4, rtol=1e-4)
    without = load(tmp_path, mtp_head=False)
    assert without.mtp_head is None
    own = sum(tensor.nbytes for tensor in oracle.head.parameters())
    assert model.weight_bytes - without.weight_bytes == pytest.approx(own, rel=0.02)


@torch.inference_mode()
def test_a_large_lm_head_drafts_from_an_int8_copy_that_follows_updates(tmp_path, monkeypatch):
    hybrids.build_with_head(tmp_path)
    description = describe_model(
        Config.from_options(tmp_path, dtype="bfloat16").model, mtp_head=True
    )
    description = replace(description, support=QuantSupport(packs=False))
    small = load_model(description, CPU, 2**30)
    monkeypatch.setattr(mtp, "LARGE_HEAD_BYTES", 0)
    large = load_model(description, CPU, 2**30)
    hidden, weight = torch.randn(3, small.hidden_size).bfloat16(), small.vocabulary.head.weight
    (name,) = small.vocabulary.head.parts

    for _ in range(2):
        exact, rounded = torch.empty(2, 3, tiny.VOCAB)
        small.mtp_head.logits(hidden, exact)
        large.mtp_head.logits(hidden, rounded)
        assert 0 < (rounded - exact).norm() < 0.02 * exact.norm()
        update = torch.randn_like(weight)
        for model in (small, large):
            model.source.weights.targets[f"{name}.weight"].put(update)
    assert large.weight_bytes - small.weight_bytes == pytest.approx(weight.nbytes / 2, rel=0.1)


def as_nemotron_saves_it(folder):
    """The oracle, how to run the head's layers, their tensors' sources, and the outer names."""
    oracle = hybrids.build(folder, "nemotron_h")
    blocks = oracle.model.model.layers
    kinds = [block.block_type for block in blocks]
    attention, experts = kinds.index("full_attention"), kinds.index("moe")
    copies = {
        f"backbone.layers.{i}.": f"mtp.layers.{n}." for n, i in enumerate([attention, experts])
    }
    outer = ["0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"]

    def layers(x, mask):
        return blocks[experts](blocks[attention](x, attention_mask=mask))

    return oracle, layers, copies, [f"mtp.layers.{name}" for name in outer]


def as_glm_saves_it(folder):
    oracle = routed_models.build(folder, "glm4_moe")
    inner, outer = oracle.model.model, ["enorm", "hnorm", "eh_proj", "shared_head.norm"]

    def layers(x, mask):
        angles = inner.rotary_emb(x, torch.arange(x.shape[1])[None])
        return inner.layers[2](x, attention_mask=mask, position_embeddings=angles)

    copies = {"model.layers.2.": "model.layers.3."}
    return oracle, layers, copies, [f"model.layers.3.{name}" for name in outer]


@pytest.mark.parametrize("build", [as_nemotron_saves_it, as_glm_saves_it])
@torch.no_grad()
def test_nemotron_s_and_glm_s_heads_match_copies_of_their_layers(tmp_path, build):
    oracle, layers, copies, outer = build(tmp_path)
    enorm, hnorm, last = 1 + torch.randn(3, 64) / 3
    weights = enorm, hnorm, (projection := torch.randn(64, 128) / 8), last

    def with_head(saved):
        for old, new in copies.items():
            saved |= {n.replace(old, new): t.clone() for n, t in saved.items() if n.startswith(old)}
        return saved | {f"{n}.weight": t.clone() for n, t in zip(outer, weights, strict=True)}

    hybrids.edit(tmp_path, with_head)
    options = {"hf_overrides": {"num_nextn_predict_layers": 1}}
    tokens, previous = tiny.prompt(20), torch.randn(20, 64)

    got = predict(load(tmp_path, **options).mtp_head, tokens, previous)

    def norm(x, weight):
        return F.rms_norm(x, [64], weight, 1e-5)

    embedded = oracle.model.get_input_embeddings()(torch.tensor(tokens))
    x = torch.cat([norm(embedded, enorm), norm(previous, hnorm)], 1) @ projection.T
    hidden = norm(layers(x[None], torch.full((1, 1, 20, 20), -torch.inf).triu(1))[0], last)
    torch.testing.assert_close(got, (hidden, oracle.model.lm_head(hidden)), atol=1e-4, rtol=1e-4)
    assert load(tmp_path, mtp_head=False, **options).mtp_head is None


def test_a_head_that_cannot_run_is_refused_with_the_reason(tmp_path, tiny_llama):
    hybrids.build(tmp_path, "qwen3_5")

    with pytest.raises(ConfigError, match="has no mtp tensors"):
        load(tmp_path)
    with pytest.raises(ConfigError, match="has none of a kind"):
        load(tiny_llama.folder)
    with pytest.raises(ConfigError, match="not run on the native decoder"):
        load(tmp_path, model_impl="transformers")
    with pytest.raises(ConfigError, match="mtp do not work with --pipeline-parallel-size"):
        mtp = {"method": "mtp", "num_speculative_tokens": 1}
        load(tmp_path, speculative_config=mtp, pipeline_parallel_size=2)
    hybrids.edit(tmp_path, lambda tensors: tensors | {"mtp.norm.weight": torch.ones(64)})
    with pytest.raises(ModelError, match=r"missing: mtp\.fc"):
        load(tmp_path)
