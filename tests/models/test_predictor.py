"""A checkpoint's prediction head computes what Transformers' modules do, when they are so wired."""

import numpy as np
import pytest
import torch

from fleetwing import ConfigError, ModelError
from fleetwing.core.config import Config
from fleetwing.layers.batch import Batch
from fleetwing.models.loader import load_model
from fleetwing.ops.attention import CacheView, Layout, plan_attention
from fleetwing.ops.cache import empty_cache
from tests import hybrids, tiny

CPU = torch.device("cpu")


def load(folder, predictor=True, **options):
    config = Config.from_options(folder, dtype="float32", **options).model
    return load_model(config, CPU, 2**30, predictor=predictor)


def predict(predictor, following, previous):
    (spec,), count = predictor.cache_specs, len(following)
    first, places = np.zeros(1, np.int32), torch.arange(count, dtype=torch.int32)
    layout = Layout(first, first, first + count, first, [], count, 1, False)
    plan = torch.from_numpy(plan_attention(layout, spec))
    view = CacheView(spec, places[None], places, plan, 1, False)
    caches = [(empty_cache(spec, count, torch.float32, CPU), view)]
    batch = Batch(torch.tensor(following), places, 0 * places, caches, None, layout, (), previous)
    hidden, logits = predictor(batch), torch.empty(count, tiny.VOCAB)
    predictor.logits(hidden, logits)
    return predictor.hand_on(hidden), logits


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
@torch.no_grad()
def test_the_head_matches_one_made_of_transformers_modules(tmp_path, name):
    oracle, tokens = hybrids.build_with_head(tmp_path, name), tiny.prompt(20)
    model, last = load(tmp_path), []
    oracle.model.model.norm.register_forward_hook(lambda _, x, y: last.extend([x[0][0], y[0]]))
    oracle.logits(tokens[:-1])

    got = predict(model.predictor, tokens[1:], model.hand_on(last[0]))

    torch.testing.assert_close(got, oracle.head(tokens[1:], last[1]), atol=1e-4, rtol=1e-4)
    without = load(tmp_path, predictor=False)
    assert without.predictor is None
    own = sum(tensor.nbytes for tensor in oracle.head.parameters())
    assert model.weight_bytes - without.weight_bytes == pytest.approx(own, rel=0.02)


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
