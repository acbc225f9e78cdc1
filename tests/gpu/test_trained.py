"""Real text through trained weights, whose outliers random ones lack."""

import pytest

from fleetwing import LLM, SamplingParams
from tests.gpu.accuracy import ALTERNATIVES, MODEL, Judge, licence_tokens
from tests.tiny import request, run


@pytest.fixture(scope="module")
def text():
    return licence_tokens()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_generating_and_scoring(text, dtype):
    judge = Judge(MODEL, dtype)
    engine = judge.engine(max_num_seqs=16)

    judge.check(engine, [text[:300]], 64)
    judge.check(engine, [text[100 * i : 150 * i + 20] for i in range(12)], 32)
    (scored,) = run(engine, [request(text, 0, prompt_logprobs=ALTERNATIVES)])

    judge.assert_accurate([(text[:-1], scored.prompt_logprobs)])


def test_float32_draws_what_the_cpu_draws(text):
    prompts = [{"prompt_token_ids": text[200 * i : 200 * i + 50]} for i in range(4)]
    settings = [
        {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"temperature": 0.8, "top_p": 0.9, "seed": 1},
        {"temperature": 1.2, "top_k": 20, "top_p": 0.95, "seed": 2, "logit_bias": {300: 4}},
        {"temperature": 1.0, "min_p": 0.05, "seed": 3, "min_tokens": 24},
    ]
    sampling = [SamplingParams(max_tokens=24, **each) for each in settings]

    def generate(device):
        llm = LLM(MODEL, device=device, dtype="float32", max_num_seqs=4, kv_cache_tokens=8192)
        return [result.outputs[0].token_ids for result in llm.generate(prompts, sampling)]

    assert generate("cuda") == generate("cpu")
