"""The cache of compiled kernels saves time, and can cost nothing else."""

import os
import subprocess
import sys

SCRIPT = """
import sys, torch
from fleetwing.platforms.cpu import CpuPlatform
print(CpuPlatform().ops["take_rows"](torch.tensor([5, 7]), torch.tensor([1])).item())
print("numba" in sys.modules)
"""


def compiles(cache):
    """Run a kernel in a new process, and say whether it had to compile."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    result, compiled = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], env=environment, text=True
    ).split()
    assert result == "7"
    return compiled == "True"


def test_kernels_are_compiled_once_and_again_if_damaged(tmp_path):
    assert compiles(tmp_path)
    first, second = tmp_path.rglob("*.o")
    first.write_bytes(first.read_bytes()[:-300] + bytes(300))
    second.write_bytes(b"")

    assert compiles(tmp_path)
    assert not compiles(tmp_path)


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root.

    assert compiles(tmp_path / "file")
