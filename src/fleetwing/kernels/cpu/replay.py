"""A captured step."""

import logging
from collections.abc import Callable

from fleetwing.kernels.cpu.launcher import Launcher
from fleetwing.kernels.cpu.recording import Recording
from fleetwing.kernels.cpu.threads import team

log = logging.getLogger(__name__)


class Replay:
    """Records `step` as it first runs, so that sizes which never come up cost nothing."""

    def __init__(self, launcher: Launcher, step: Callable[[], None]) -> None:
        self._launcher, self._step = launcher, step
        self.recording: Recording | None = None

    def __call__(self) -> None:
        if self.recording is None:
            self.recording = self._record()
        elif self.recording.obstacle:
            self._step()
        else:
            team().run(self.recording.program, self.recording.together)

    def _record(self) -> Recording:
        launcher = self._launcher
        recording, lent = Recording(launcher.buffers), launcher.buffers.lent
        launcher.recording = recording
        try:
            with recording:
                self._step()
        finally:
            launcher.recording = None
        recording.program.append(0)
        if launcher.buffers.lent > lent:
            recording.obstacle = recording.obstacle or "a result that outlives it"
        if recording.obstacle:
            log.debug(f"A step runs unrecorded, because of {recording.obstacle}.")
        return recording
