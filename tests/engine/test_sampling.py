"""Sampling, against Transformers' own processors."""

from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fleetwing.core.request import Sampling
from tests import tiny
from tests.tiny import prompt, request, run


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return tiny_llama.engine(tiny.cpu_platform(depth=2))


@pytest.mark.parametrize(
    ("limits", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.4}, [TopPLogitsWarper(0.4)]),
        ({"top_k": 9, "top_p": 0.7}, [TopKLogitsWarper(9), TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_draws_follow_the_distribution(tiny_llama, engine, limits, warpers):
    draws, tokens = 1500, prompt(2)
    scores = tiny_llama.logits(tokens)[-1:] / 0.7
    for warper in warpers:
        scores = warper(None, scores)
    want = scores[0].softmax(-1)

    samplings = [Sampling(0.7, seed=seed, **limits) for seed in range(draws)]
    results = run(engine, [request(tokens, 1, sampling=s, logprobs=None) for s in samplings])

    seen = torch.bincount(torch.tensor([r.tokens[0] for r in results]), minlength=len(want))
    assert not seen[want == 0].any()
    assert ((seen - draws * want).abs() <= 4.5 * (draws * want).sqrt() + 2 * (want < 0.01)).all()


def test_a_draw_depends_on_its_seed_and_not_on_its_neighbours(tiny_llama, engine):
    def seeded(seed):
        return request(prompt(9), 80, sampling=Sampling(1.0, top_p=0.95, seed=seed))

    (alone,) = run(engine, [seeded(7)])
    cramped = tiny_llama.engine(kv_cache_tokens=100, max_num_batched_tokens=8)
    crowd = run(cramped, [seeded(seed) for seed in (8, 7 + 2**32, 2**63 - 1, 7)])

    assert cramped.stats.preemptions > 0
    assert [result.tokens == alone.tokens for result in crowd] == [False, False, False, True]


def test_bias_penalties_and_min_tokens_leave_logprobs_alone(tiny_llama, engine):
    tokens, stop = prompt(30), 5
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": -0.9, "presence_penalty": 1.2}
    sampling = Sampling(logit_bias={stop: 100, 9: 3.5}, **penalties)
    guided = request(tokens, 40, sampling=sampling, min_tokens=25, stop_ids=frozenset({stop}))

    got, neighbour = run(engine, [guided, request(tokens, 10)])

    want, logprobs = [], []
    while len(want) < 25:
        scores = tiny_llama.logits(tokens + want)[-1:]
        raw = scores[0].log_softmax(-1)
        scores[0, 9] += 3.5
        scores[0, stop] = -torch.inf
        scores = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([tokens + want]), scores)[0]
        for token, times in Counter(want).items():
            scores[token] -= -0.9 * times + 1.2
        want.append(scores.argmax().item())
        logprobs.append(raw[want[-1]].item())
    assert max(Counter(want).values()) > 1
    assert (got.tokens, got.finish.reason) == ([*want, stop], "stop")
    assert [s.logprob for s in got.logprobs[:-1]] == pytest.approx(logprobs, abs=tiny.TOLERANCE)
    tiny_llama.assert_greedy(tokens, neighbour)
