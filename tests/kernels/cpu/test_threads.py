"""The team of threads."""

import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from fleetwing.kernels.cpu import launcher
from fleetwing.kernels.cpu.threads import Team, cpu_quota, thread_count
from fleetwing.ops.linear import linear
from fleetwing.ops.op import using
from fleetwing.platforms.cpu import CpuPlatform


def products(weight, inputs):
    cpu = CpuPlatform()
    packed = cpu.pack(weight)
    with using(cpu.ops):
        return torch.cat([linear(x, packed) for x in inputs])


def test_more_threads_than_cores_and_several_engines_change_no_result(monkeypatch):
    weight, inputs = torch.randn(1000, 300), [torch.randn(1 + i % 40, 300) for i in range(200)]
    alone, crowd = Team(1), Team(thread_count() + 3)
    monkeypatch.setattr(launcher, "team", lambda: alone)
    wanted = products(weight, inputs)
    monkeypatch.setattr(launcher, "team", lambda: crowd)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(products, [weight] * 3, [inputs] * 3))

    assert all(torch.equal(got, wanted) for got in results)


def test_idle_workers_sleep(monkeypatch):
    before, pair = set(threading.enumerate()), Team(2)
    monkeypatch.setattr(launcher, "team", lambda: pair)
    products(torch.randn(1000, 300), [torch.randn(9, 300)])
    (worker,) = (t for t in set(threading.enumerate()) - before if "fleetwing-cpu" in t.name)
    if not psutil.LINUX:
        pytest.skip("Only Linux reports a thread's state.")

    deadline, asleep = time.monotonic() + 60, 0
    while asleep < 10 and time.monotonic() < deadline:
        time.sleep(0.01)
        asleep = (asleep + 1) * (psutil.Process(worker.native_id).status() == "sleeping")

    assert asleep == 10


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="There is no affinity to set.")
def test_threads_follow_affinity():
    def pinned():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # This thread's alone.
        return thread_count()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(pinned).result() == 1


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_a_containers_quota_is_read(tmp_path, membership, files, cores):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")

    assert cpu_quota(tmp_path, tmp_path / "membership") == cores
