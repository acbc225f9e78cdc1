"""A batch survives bad lines, odd files and a kill."""

import json
import subprocess

import psutil
import pytest

from fleetwing import ConfigError
from fleetwing.server.batch_files import Journal, read_lines
from tests.server.live import ENV, FLEETWING, SMALL, gone, wait_for

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3.0}


def line(custom_id, url="/v1/completions", **body):
    entry = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(entry, ensure_ascii=False)


def test_bad_lines_and_a_kill_lose_and_repeat_nothing(model, tmp_path):
    fields = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    good = [line(f"r{i}", prompt=[i + 1, 7], **fields) for i in range(60)]
    bad = [
        "{oops",
        "[]",
        line("r0", prompt="again"),
        line("n", top_p=float("nan")),
        line("u", "/v2"),
    ]
    lines = [good[0], *bad, line("chat", "/v1/chat/completions", **CHAT), *good[1:]]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    command = [*FLEETWING, "run-batch", "-i", source, "-o", out, "--model", model.folder, *SMALL]

    first = subprocess.Popen([*command, "--max-num-seqs", "1"], env=ENV)
    try:
        wait_for(lambda: out.exists() and out.read_bytes().count(b"\n") >= 9)
        (engine,) = psutil.Process(first.pid).children()
    finally:
        first.kill()
        first.wait()
    wait_for(lambda: gone(engine))
    kept = out.read_bytes().splitlines()[:-1]
    assert len(kept) < len(lines) - 1
    out.write_bytes(b"\n".join(kept) + b'\n{"id":"batch_req_0123","cus')

    done = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert f"61 lines succeeded and 5 failed; {len(kept)} were done before" in done.stderr
    assert set(kept) < set(out.read_bytes().splitlines())
    records = [json.loads(text) for text in out.read_bytes().splitlines()]
    names = ["r0", None, None, "r0", "n", "u", "chat", *(f"r{i}" for i in range(1, 60))]
    assert [record["custom_id"] for record in records] == names
    assert [record["error"]["line"] for record in records if record["error"]] == [3, 5, 7, 9, 11]
    for i, record in enumerate([records[0], *records[7:]]):
        tokens = record["response"]["body"]["choices"][0]["token_ids"]
        assert tokens[0] == model.logits([i + 1, 7])[-1].argmax() and len(tokens) == 24


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n\n"])
def test_files_read_like_clean_ones(tmp_path, encoding, ending):
    lines = [line("a", prompt="café\u2028🦜\x85"), line("b", prompt="x")]
    (tmp_path / "in").write_bytes(ending.join(["", *lines, ""]).encode(encoding))
    assert [read.data.decode() for read in read_lines(tmp_path / "in")] == lines


def test_a_json_list_is_read_and_an_empty_file_refused(tmp_path):
    lines = [line("a", prompt="café"), line("b", prompt="x")]
    (tmp_path / "in").write_text(json.dumps(list(map(json.loads, lines)), indent=2))
    assert [json.loads(r.data) for r in read_lines(tmp_path / "in")] == list(map(json.loads, lines))
    (tmp_path / "in").write_text("\n")
    with pytest.raises(ConfigError, match="no requests"):
        read_lines(tmp_path / "in")


def test_the_output_is_never_another_run_s(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"

    def start(*lines, model="m"):
        source.write_text("\n".join(lines))
        return Journal(out, read_lines(source), model), [read.id for read in read_lines(source)]

    journal, (good, bad) = start("good", "bad")
    with pytest.raises(ConfigError, match="Another run"):
        start("good", "bad")
    journal.write({"id": bad, "error": {"code": "x"}})
    journal.write({"id": good, "response": {"body": {"model": "m"}}, "error": None})
    journal.finish()
    before = out.read_bytes()
    for lines, model in ((["other"], "m"), (["good"], "other")):
        with pytest.raises(ConfigError, match="something other"):
            start(*lines, model=model)
    assert out.read_bytes() == before

    journal, (_, mended) = start("good", "mended")
    assert list(journal.done) == [good]
    journal.write({"id": mended, "error": None})
    journal.finish()
    assert [json.loads(text)["id"] for text in out.read_text().splitlines()] == [good, mended]

    out.write_text("my notes")
    with pytest.raises(ConfigError, match="something other"):
        start("good")
    assert out.read_text() == "my notes"
