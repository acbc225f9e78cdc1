"""The front end's handle on an engine that runs in a process of its own."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref

from fleetwing.core import errors
from fleetwing.core.config import Config
from fleetwing.core.logs import logger
from fleetwing.engine.transport import Failed, Link, Ready

# Terminals and service managers send these to every process. The parent decides when the engine
# stops, since it may first finish the requests in flight.
PARENTS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LONGEST_FOLDER = 70  # A socket's whole path may take about 100 bytes.


class EngineProcess:
    """Starts loading at once and returns, so that the caller can get ready in the meantime."""

    def __init__(self, config: Config) -> None:
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
        folder = tempfile.mkdtemp(prefix="fleetwing-", dir=None if short else "/tmp")
        self.link = Link(folder, front=True)
        # Only the engine holds the other end, so this one turns readable when the engine ends.
        self.sentinel, held = os.pipe()
        # The child inherits the mask, and lifts it once it has its own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, PARENTS_SIGNALS)
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "fleetwing.engine.host", folder, str(held)],
                stdin=subprocess.PIPE,
                pass_fds=[held],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(held)
        self.close = weakref.finalize(self, _stop, self._child, self.link, self.sentinel, folder)
        assert self._child.stdin is not None
        pickle.dump((config, logger.getEffectiveLevel()), self._child.stdin)
        self._child.stdin.flush()

    @property
    def pid(self) -> int:
        return self._child.pid

    def wait_until_ready(self) -> Ready:
        while not self.link.wait(0.1):
            if self._child.poll() is not None and not self.link.wait(0.2):
                raise errors.EngineError(self.cause_of_death())
        report: Ready | Failed = self.link.receive()
        if isinstance(report, Failed):
            raise getattr(errors, report.kind, errors.EngineError)(report.message, fix=report.fix)
        return report

    def cause_of_death(self) -> str:
        try:
            status = self._child.wait(0.2)
        except subprocess.TimeoutExpired:
            return "The engine's process has ended."
        if status == -signal.SIGKILL:
            return "The engine's process was killed, perhaps because memory ran out."
        how = f"signal {-status}" if status < 0 else f"status {status}"
        return f"The engine's process ended with {how}."


def _stop(child: subprocess.Popen[bytes], link: Link, sentinel: int, folder: str) -> None:
    try:
        child.communicate(b".", timeout=5)  # Anything on its input, or its end, means "leave".
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        child.kill()
        child.wait()
    link.close()
    with contextlib.suppress(OSError):
        os.close(sentinel)
    shutil.rmtree(folder, ignore_errors=True)
