"""The whole server on a tiny model, against Transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.live import metric, wait_for
from tests.text import kit

PROMPT = "In the café 🦜 there"
ASK = [{"role": "user", "content": "Hello there"}]
LAMP = kit.tool("lamp", room={"enum": ["hall", "café"]}, on={"type": "boolean"})
SCHEMA = LAMP["function"]["parameters"]


def post(live, path="/v1/completions", **body):
    reply = live.http.post(path, json={"temperature": 0, **body})
    assert reply.status_code == 200, reply.text
    if not body.get("stream"):
        return reply.json()
    *events, done, _ = reply.text.split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def complete(live, stream, **body):
    """Each choice, with a stream's chunks joined."""
    answer, joined = post(live, stream=stream, **body), {}
    for choice in [c for part in (answer if stream else [answer]) for c in part["choices"]]:
        first = joined.setdefault(choice["index"], choice)
        if first is not choice:
            assert first["finish_reason"] is None
            first["text"] += choice["text"]
            first["finish_reason"] = choice["finish_reason"]
            for key, values in (choice["logprobs"] or {}).items():
                first["logprobs"][key] += values
    return [joined[index] for index in sorted(joined)]


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model.logits(ids)[-1].argmax()))
    return ids[-count:]


def test_text_and_logprobs_match_transformers(live, model, stream):
    ids = model.tokenizer.encode(PROMPT)
    new = greedy(model, ids, 24)
    fields = {"prompt": PROMPT, "max_tokens": 24, "ignore_eos": True, "echo": True, "logprobs": 2}
    rows = model.logits(ids + new).log_softmax(-1)
    for choice in complete(live, stream, n=2, **fields):
        assert choice["text"] == PROMPT + model.tokenizer.decode(new, skip_special_tokens=True)
        first, *scores = choice["logprobs"]["token_logprobs"]
        want = [float(row[token]) for row, token in zip(rows, (ids + new)[1:], strict=False)]
        assert first is None and scores == pytest.approx(want, abs=1e-3)
        assert choice["logprobs"]["text_offset"][len(ids)] == len(PROMPT)


def test_a_long_scored_prompt_streams_as_it_answers_whole(live):
    fields = {"prompt": [7, 8, 9] * 200, "max_tokens": 30, "echo": True, "logprobs": 1, "n": 2}
    whole, streamed = (
        complete(live, stream, ignore_eos=True, **fields) for stream in (False, True)
    )
    for ours, theirs in zip(streamed, whole, strict=True):
        assert ours["logprobs"]["tokens"] == theirs["logprobs"]["tokens"]
        assert (len(ours["logprobs"]["tokens"]), ours["finish_reason"]) == (630, "length")


def test_scoring_alone(live, model, stream):
    (choice,) = complete(live, stream, prompt=[5, 6, 7], max_tokens=0, prompt_logprobs=0)
    want = model.logits([5, 6, 7]).log_softmax(-1)
    assert choice["prompt_logprobs"][2]["7"]["logprob"] == pytest.approx(
        float(want[1, 7]), abs=1e-3
    )
    assert (choice["text"], choice["finish_reason"]) == ("", "length")


def test_streams_equal_whole_answers_among_other_requests(live):
    def sample(seed, stream):
        fields = {"temperature": 1, "seed": seed, "n": 2, "max_tokens": 40, "stop": ["e", "ab"]}
        choices = complete(live, stream, prompt=[PROMPT, "x"], **fields)
        return [(choice["text"], choice["finish_reason"]) for choice in choices]

    with ThreadPoolExecutor(8) as pool:
        streamed = list(pool.map(sample, range(8), [True] * 8))
    assert streamed == [sample(seed, False) for seed in range(8)]
    everything = {choice for choices in streamed for choice in choices}
    assert len(everything) > 24 and {reason for _, reason in everything} == {"stop", "length"}


def test_chat_renders_as_transformers_does(live, model):
    ids = model.tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_dict=False)
    answer = post(live, "/v1/chat/completions", messages=ASK, max_tokens=6, return_token_ids=True)
    assert (answer["prompt_token_ids"], answer["choices"][0]["token_ids"]) == (
        ids,
        greedy(model, ids, 6),
    )
    assert live.http.post("/tokenize", json={"messages": ASK}).json()["tokens"] == ids
    text = live.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert text == model.tokenizer.decode(ids)


def test_cache_salt_keeps_tenants_apart(live):
    def cached(salt):
        usage = post(live, prompt=list(range(40)), max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("b")] == [0, 0] and cached("a") >= 32


def test_a_random_model_follows_schemas_in_every_protocol(live):
    fields = {"temperature": 1, "seed": 1}
    shape = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": SCHEMA}}
    chat = post(live, "/v1/chat/completions", messages=ASK, n=6, response_format=shape, **fields)
    values = [json.loads(choice["message"]["content"]) for choice in chat["choices"]]
    chat = post(live, "/v1/chat/completions", messages=ASK, tools=[LAMP], tool_choice="required")
    values += [
        json.loads(c["function"]["arguments"]) for c in chat["choices"][0]["message"]["tool_calls"]
    ]
    text = {"format": {"type": "json_schema", "name": "lamp", "schema": SCHEMA}}
    (item,) = post(live, "/v1/responses", input="Hi", text=text, **fields)["output"]
    values.append(json.loads(item["content"][0]["text"]))
    fields |= {"tools": [{"name": "lamp", "input_schema": SCHEMA}], "max_tokens": 300}
    named = {"type": "tool", "name": "lamp"}
    (block,) = post(live, "/v1/messages", messages=ASK, tool_choice=named, **fields)["content"]
    for value in [*values, block["input"]]:
        jsonschema.validate(value, SCHEMA)


def test_a_grammar_with_ignore_eos_runs_to_its_limit(live):
    wanted = {"choice": ["yes"]}
    answer = post(live, prompt="a", max_tokens=12, ignore_eos=True, structured_outputs=wanted)
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == ("yes", 12)


def test_a_grammar_that_only_the_engine_can_fault_is_a_400(live, stream):
    body = {"prompt": "a", "stream": stream, "structured_outputs": {"grammar": "start: <|absent|>"}}
    reply = live.http.post("/v1/completions", json=body)
    assert reply.status_code == 400 and "<|absent|>" in reply.json()["error"]["message"]


def test_a_text_model_refuses_images(live):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    reply = live.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": [image]}]}
    )
    assert reply.status_code == 400 and "images" in reply.json()["error"]["message"]


def test_a_disconnect_frees_every_slot(live):
    body = {"prompt": "a", "n": 8, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    before = metric(live.http, "generation_tokens_total")
    with live.http.stream("POST", "/v1/completions", json=body):
        wait_for(lambda: metric(live.http, "kv_cache_usage_perc") > 0)
    wait_for(lambda: metric(live.http, "kv_cache_usage_perc") == 0)
    assert metric(live.http, "generation_tokens_total") - before < 8000


def test_metrics_count_and_logs_keep_no_prompt(live):
    def scrape():
        families = text_string_to_metric_families(live.http.get("/metrics").text)
        return {s.name.removeprefix("fleetwing:"): s.value for f in families for s in f.samples}

    before = scrape()
    answer = post(live, prompt="zebra", max_tokens=5, ignore_eos=True)
    grown = {name: value - before[name] for name, value in scrape().items()}
    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (5, 5)
    assert grown["inter_token_latency_seconds_count"] == 4
    for name in ("time_to_first_token", "request_queue_time", "e2e_request_latency"):
        assert grown[f"{name}_seconds_count"] == 1 and grown[f"{name}_seconds_sum"] > 0
    live.http.post("/v1/completions", json={"prompt": "zebra", "n": "zebra"})
    wait_for(lambda: answer["id"].removeprefix("cmpl-") in live.log())
    assert "zebra" not in live.log()


def test_the_front_end_does_without_torch(live):
    assert any("libtorch" in part.path for part in live.engine.memory_maps())
    assert not any("libtorch" in part.path for part in live.engine.parent().memory_maps())
