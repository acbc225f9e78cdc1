"""Workers as processes on this machine. The engine reaches them without any listening socket."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

from fleetwing.core.config import Config
from fleetwing.engine.ranks.messages import Seat


class LocalProcesses:
    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="fleetwing-ranks-")
        self._children: list[subprocess.Popen[bytes]] = []

    def launch(self, config: Config) -> list[tuple[socket.socket, Seat]]:
        world, store, workers = config.parallel.world_size, f"{self._folder}/store", []
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        for rank in range(world):
            ours, theirs = socket.socketpair()
            with theirs:
                fd = theirs.fileno()
                command = [sys.executable, "-P", "-m", "fleetwing.engine.ranks.worker", str(fd)]
                self._children.append(
                    # In a session of its own, since Ctrl-C is for the engine to act on.
                    subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        pass_fds=[fd],
                        env=env,
                        start_new_session=True,
                    )
                )
            seat = Seat("127.0.0.1", rank, world, config.device.device, rank, store)
            workers.append((ours, seat))
        return workers

    def how_it_ended(self, rank: int) -> str:
        try:
            status = self._children[rank].wait(0.2)
        except subprocess.TimeoutExpired:
            return "has ended"
        if status == -signal.SIGKILL:
            return "was killed, perhaps because memory ran out"
        return f"ended with signal {-status}" if status < 0 else f"ended with status {status}"

    def stop(self) -> None:
        for child in self._children:
            child.kill()  # They have nothing to save, and may be suspended.
        for child in self._children:
            child.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
