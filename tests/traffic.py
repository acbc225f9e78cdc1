"""Requests that arrive at random steps, for the tests of determinism."""

from tests import tiny


def in_traffic(rng, engine, requests):
    waiting, results = rng.sample(requests, len(requests)), {r.id: tiny.Result() for r in requests}
    while waiting or engine.busy:
        while waiting and rng.random() < 0.8:
            engine.add(waiting.pop())
        tiny.collect(engine.step(), results)
    return list(results.values())


def bits(results):
    return [(result.tokens, result.logprobs) for result in results]
