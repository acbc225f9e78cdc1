"""The real front end over an engine that says what a test tells it to.

No small model reasons and then calls two tools, or fails on demand. This engine's reply to a
request is the request's `cache_salt`, one token a step unless `burst` says more.
"""

import os
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import uvicorn

from fleetwing.api.client import EngineClient
from fleetwing.api.intake import Intake
from fleetwing.core.output import EngineInfo, Finish, Stats, StepOutput, TokenLogprobs
from fleetwing.engine.host import serve
from fleetwing.engine.transport import Abort, Link, Ready
from fleetwing.server.config import ServerConfig
from fleetwing.server.listener import claim
from fleetwing.server.run import http_config
from fleetwing.server.service import Service
from tests.text import kit

FAIL, HANG = "<|python_tag|>", "[ARGS]"  # In a script: fail here, or go no further.


class ScriptedEngine:
    workers = None

    def __init__(self, tokenizer):
        self.tokenizer, self.scripts, self.requests = tokenizer, {}, []
        self.default, self.burst, self.scored = "Hello.", 1, set()

    @property
    def busy(self):
        return bool(self.scripts)

    @property
    def stats(self):
        return Stats(running=len(self.scripts), slots_in_use=len(self.scripts), slots_total=8)

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    def add(self, request):
        self.requests.append(request)
        if request.logprobs is not None:
            self.scored.add(request.id)
        tokens = [*self.tokenizer.encode(request.cache_salt or self.default), self.tokenizer.end_id]
        self.scripts[request.id] = tokens[: request.max_tokens]

    def abort(self, request_id):
        if request_id < 0:
            raise SystemExit
        self.scripts.pop(request_id, None)

    def step(self):
        time.sleep(0.001)
        out = StepOutput(started=dict.fromkeys(self.scripts, 0))
        for request_id, script in list(self.scripts.items()):
            for _ in range(min(self.burst, len(script))):
                self._say(request_id, script, out)
        for request_id in out.finished:
            del self.scripts[request_id]
        return out

    def _say(self, request_id, script, out):
        if script[0] == self.tokenizer.added[FAIL]:
            out.finished[request_id] = Finish("error", "The logits were NaN.")
        elif script[0] != self.tokenizer.added[HANG]:
            out.ids.append(request_id)
            out.tokens.append(token := script.pop(0))
            if request_id in self.scored:
                entry = TokenLogprobs(-token / 100, 1, [token], [-token / 100])
                out.logprobs.setdefault(request_id, []).append(entry)
            if not script:
                reason = "stop" if token == self.tokenizer.end_id else "length"
                out.finished[request_id] = Finish(reason)


class Pictures:
    """Stands in for a model's processor, and keeps what it was given."""

    def __init__(self, tokenizer):
        self.tokenizer, self.seen = tokenizer, []

    def encode(self, text, sources, special):
        self.seen = sources
        return self.tokenizer.encode(text), None


@contextmanager
def scripted_server(folder, **settings):
    config, assets = kit.load(kit.write_tokenizer(folder, kit.QWEN), served_model_name="scripted")
    engine = ScriptedEngine(assets.tokenizer)
    info = EngineInfo("native", 1, "cpu", "float32", kit.VOCAB, 2048, 2, 4096)
    intake = Intake(config, assets, info)
    intake._processor = pictures = Pictures(assets.tokenizer)
    with (
        tempfile.TemporaryDirectory() as sockets,
        claim(ServerConfig(port=0)) as listener,
    ):
        listener.listen()
        front, back = Link(sockets, front=True), Link(sockets, front=False)
        sentinel, held = os.pipe()
        process = SimpleNamespace(link=front, sentinel=sentinel)
        client = EngineClient(process, Ready(info, Stats()), 60)
        service = Service(config, ServerConfig(**settings), client, intake)
        server = uvicorn.Server(http_config(service))
        server.config.timeout_graceful_shutdown = 1

        def run_engine():
            with suppress(SystemExit):
                serve(engine, back)

        threads = [
            threading.Thread(target=run_engine, daemon=True),
            threading.Thread(target=server.run, args=[[listener]], daemon=True),
        ]
        for thread in threads:
            thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
            http.get("/health")
            yield SimpleNamespace(
                url=url,
                http=http,
                engine=engine,
                pictures=pictures,
                service=service,
                connections=server.server_state.connections,
            )
        server.should_exit = True
        threads[1].join()
        front.send(Abort([-1]))
        threads[0].join()
        for link in (front, back):
            link.close()
        for descriptor in (sentinel, held):
            os.close(descriptor)
