"""The engine's process: loads the model, then steps and reports until its parent leaves."""

import gc
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from fleetwing.core.config import Config
from fleetwing.core.errors import FleetwingError
from fleetwing.core.logs import logger, show_logs
from fleetwing.core.output import StepOutput
from fleetwing.engine.process import PARENTS_SIGNALS
from fleetwing.engine.transport import Add, Failed, Link, Ready, Update

if TYPE_CHECKING:
    from fleetwing.engine.engine import Engine

_HEARTBEAT = 0.25  # Seconds of steps without output, after which the engine reports anyway.
_QUIET = 1.0  # Seconds without a first request, after which there is time to prepare.
_GRACE = 3.0  # Seconds to close the engine in, once the parent has gone.


def serve(engine: "Engine", link: Link) -> None:
    reported = time.monotonic()
    while True:
        commanded = False
        if not engine.busy:
            while engine.workers and not link.wait(_HEARTBEAT):
                engine.workers.check()  # So that /health fails if a rank is lost meanwhile.
            _obey(engine, link)  # Blocks, so an idle engine uses no processor time.
            commanded = True
        while link.pending:
            _obey(engine, link)
            commanded = True
        output = engine.step() if engine.busy else StepOutput()
        now = time.monotonic()
        if output or commanded or not engine.busy or now - reported > _HEARTBEAT:
            link.send(Update(output, engine.stats))
            reported = now


def _obey(engine: "Engine", link: Link) -> None:
    command = link.receive()
    if isinstance(command, Add):
        for request in command.unpacked():
            engine.add(request)
    else:
        for request_id in command.ids:
            engine.abort(request_id)


def _run(config: Config, link: Link) -> None:
    gc.disable()  # Start-up makes a million objects that all stay.
    # Torch's threads would spin for milliseconds after each op, on cores that our kernels need.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    from fleetwing.engine.engine import Engine

    gc.freeze()
    gc.enable()
    engine = Engine(config)
    try:
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        link.send(Ready(engine.info, engine.stats))
        if not link.wait(_QUIET):
            engine.grammars.preload()
        serve(engine, link)
    finally:
        engine.close()


def _follow_parent(folder: str) -> None:
    """The parent holds our input open, so this returns even if the parent was killed."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
    time.sleep(_GRACE)
    os._exit(0)


def main(folder: str, sentinel: int) -> int:
    for number in PARENTS_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PARENTS_SIGNALS)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
    os.set_inheritable(sentinel, False)
    config, level = pickle.load(sys.stdin.buffer)
    show_logs(level)
    link = Link(folder, front=False)
    try:
        threading.Thread(target=_follow_parent, args=[folder], daemon=True).start()
        _run(config, link)
    except SystemExit:
        link.close()
        return 0
    except FleetwingError as error:
        failure = Failed(type(error).__name__, error.message, error.fix)
    except Exception as error:
        logger.exception("The engine failed.")
        failure = Failed("EngineError", f"The engine failed with {type(error).__name__}.", None)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    link.send(failure)
    link.close(linger=1)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
