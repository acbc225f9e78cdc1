"""Starts the engine's process first, and gets this one ready while the model loads."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from fleetwing.core.config import Config
from fleetwing.core.hub import fetch
from fleetwing.server.config import ServerConfig

if TYPE_CHECKING:
    from fleetwing.server.service import Service

_M_ARENA_MAX = -8


@contextmanager
def launch(config: Config, settings: ServerConfig) -> Iterator["Service"]:
    from fleetwing.engine.process import EngineProcess

    process = EngineProcess(config)

    def leave(number: int, _: object) -> None:
        """An exception would wait for downloads, or be lost in some library's finalizer."""
        process.close()
        os._exit(128 + number)

    try:
        signal.signal(signal.SIGTERM, leave)
        interrupt = signal.signal(signal.SIGINT, leave)
        _share_one_heap()
        _do_without_torch(config)
        import fleetwing.server.app  # noqa: F401  (Slow, so not left until the engine is ready.)
        from fleetwing.api.async_llm import connect
        from fleetwing.server.service import Service

        service = Service(config, settings, *connect(config, process, settings.watchdog_timeout))
        signal.signal(signal.SIGINT, interrupt)
        yield service
    finally:
        process.close()


def _share_one_heap() -> None:
    """glibc gives each thread a heap, which stays as large as the biggest prompt it has read."""
    with suppress(AttributeError, OSError):  # Other C libraries have no such setting.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _do_without_torch(config: Config) -> None:
    """Transformers imports torch if it can find it: 3 s and 300 MB that a tokenizer never uses."""
    folder = fetch(config.model.model, config.model.revision)
    if config.model.trust_remote_code or any(folder.glob("*processor_config.json")):
        return
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would report the lack.
