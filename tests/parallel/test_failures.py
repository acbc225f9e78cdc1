"""A server that loses a rank."""

import json
import re
import signal
import time

import psutil
import pytest

from tests.server.live import gone, live_server, tiny_model, wait_for

TIMEOUT = 3
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 1000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("served")).folder


def ranks_of(server):
    return [psutil.Process(int(pid)) for pid in re.findall(r"Rank \d: process (\d+)", server.log())]


@pytest.mark.parametrize(
    ("flag", "blow", "cause"),
    [
        ("--tensor-parallel-size", signal.SIGKILL, "was killed"),
        ("--pipeline-parallel-size", signal.SIGSTOP, f"has not answered for {TIMEOUT} seconds"),
    ],
)
def test_losing_a_rank_in_mid_stream(folder, flag, blow, cause):
    with live_server(folder, flag, "2", "--worker-timeout", str(TIMEOUT)) as server:
        ranks = ranks_of(server)
        try:
            with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
                events = (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
                next(events)
                ranks[1].send_signal(blow)
                struck = time.monotonic()
                *_, last = events

            assert time.monotonic() - struck < TIMEOUT + 2
            assert f"Rank 1, on 127.0.0.1, {cause}" in json.loads(last)["error"]["message"]
            assert server.http.get("/health").status_code == 503
            assert f"ERROR Rank 1, on 127.0.0.1, {cause}" in server.log()
            assert all(map(gone, ranks))
            assert server.process.wait(30) != 0
        finally:
            if not gone(ranks[1]):
                ranks[1].kill()


def test_an_idle_server_notices_too(folder):
    with live_server(folder, "--tensor-parallel-size", "2") as server:
        ranks = ranks_of(server)
        assert server.http.get("/health").status_code == 200

        ranks[0].kill()

        wait_for(lambda: server.http.get("/health").status_code == 503, 5)
        assert all(map(gone, ranks))
