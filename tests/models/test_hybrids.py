"""The families that mix kinds of layers compute what Transformers does, in every mode."""


import pytest

from tests import hybrids, tiny
from tests.models.test_families import check
from tests.tiny import prompt


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    models = {}

    def get(name):
        if name not in models:
            models[name] = hybrids.build(tmp_path_factory.mktemp(name), name)
        return models[name]

    return get


@pytest.mark.parametrize("name", hybrids.MODELS)
def test_chunks_and_preemption_never_change_the_answer(built, name):
    model = built(name)
    engine = model.engine(max_num_batched_tokens=16, kv_cache_tokens=128, max_model_len=96)

    model.check(engine, [prompt(length, length) for length in (3, 45, 50)], 36)

    assert engine.info.model_impl == "native"
    assert engine.stats.preemptions > 0


@pytest.mark.parametrize("name", ["qwen3_5", "gpt_oss", "gemma4_small", "gemma4_moe"])
def test_the_references_alone_give_the_same_answer(built, name):
    platform = tiny.cpu_platform(plain_buckets=(4,), mixed_buckets=(16,))
    platform.ops, platform.capture = {}, lambda step: step

    check(built(name), platform=platform)
