"""`fleetwing serve` as a user starts it, on a tiny random model."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil

from tests import tiny
from tests.text import kit

FLEETWING = [sys.executable, "-m", "fleetwing"]
SMALL = ["--dtype", "float32", "--device", "cpu", "--kv-cache-tokens", "16k"]
ENV = {k: v for k, v in os.environ.items() if not k.endswith("_API_KEY")} | {"OMP_NUM_THREADS": "1"}


def tiny_model(folder):
    """A checkpoint with a tokenizer and a chat template, and its oracle."""
    oracle = tiny.build(folder, vocab_size=kit.VOCAB)
    kit.write_tokenizer(folder)
    oracle.tokenizer = kit.load(folder)[1].tokenizer.hf
    return oracle


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def metric(http, name):
    return float(re.search(rf"^fleetwing:{name}{{.* (\S+)$", http.get("/metrics").text, re.M)[1])


@contextmanager
def live_server(model, *flags, env=None, **client):
    with tempfile.NamedTemporaryFile("w") as file:
        command = [*FLEETWING, "serve", str(model), "--port", "0", *SMALL, *flags]
        process = subprocess.Popen(
            command, stderr=file, stdout=file, env=ENV | (env or {}), start_new_session=True
        )
        log, family = Path(file.name).read_text, [psutil.Process(process.pid)]
        try:
            wait_for(lambda: " at http" in log() or process.poll() is not None)
            assert process.poll() is None, log()
            family += family[0].children()
            url = re.search(r" at (http\S+)", log())[1]
            with httpx.Client(base_url=url, trust_env=False, timeout=120, **client) as http:
                yield SimpleNamespace(
                    url=url, http=http, process=process, engine=family[1], log=log
                )
        finally:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.resume()
            process.kill()
            process.wait()
            wait_for(lambda: all(map(gone, family)))
