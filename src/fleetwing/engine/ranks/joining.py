"""Takes a worker from an empty process to a loaded rank."""

import gc
import os
from dataclasses import replace

import psutil
import torch
import torch.distributed as dist

from fleetwing.core.cache import Capacity
from fleetwing.core.errors import ConfigError
from fleetwing.engine.ranks.messages import ModelFacts, Seat, Start
from fleetwing.platforms import Platform, device_name, load_platform
from fleetwing.runner.group import Group
from fleetwing.runner.rank import RankRunner
from fleetwing.runner.startup import start_runner


def join(start: Start, store_fd: int | None) -> tuple[RankRunner, Capacity, int, ModelFacts]:
    config, seat = start.config, start.seat
    platform = _platform(seat)
    _listen_only_at(seat)
    world = config.parallel.world_size
    store: dist.Store
    if isinstance(seat.store, str):
        store = dist.FileStore(seat.store, world)
    else:
        store = dist.TCPStore(*seat.store, world, start.rank == 0, master_listen_fd=store_fd)
    group = Group(config.parallel, platform, start.rank, store)
    if (stages := group.mesh.stages) > 1:
        platform.tuning = replace(platform.tuning, depth=stages + 1)
    runner, capacity, tokens = start_runner(config, platform, group)
    assert isinstance(runner, RankRunner)
    gc.collect()
    gc.freeze()
    model = runner.model
    facts = model.impl, str(model.dtype), model.vocab_size, model.accepts_images
    here = str(platform.device), model.weight_bytes, os.getpid()
    return runner, capacity, tokens, ModelFacts(*facts, *here)


def _platform(seat: Seat) -> Platform:
    device = device_name(seat.device)
    torch.set_num_threads(max(torch.get_num_threads() // seat.neighbours, 1))
    if device == "cpu":
        _take_share_of_cores(seat)
    if device == "cpu" or ":" in device:
        return load_platform(device)
    try:
        return load_platform(f"{device}:{seat.device_index}")
    except ConfigError as error:
        if not seat.device_index:
            raise
        raise ConfigError(
            f"{seat.neighbours} ranks need a device each. {error.message}",
            fix="Lower --tensor-parallel-size or --pipeline-parallel-size.",
        ) from None


def _take_share_of_cores(seat: Seat) -> None:
    """The CPU's kernels spin as they wait for each other, so two ranks' must not share a core."""
    from fleetwing.kernels.cpu.threads import thread_count

    if seat.neighbours > 1 and hasattr(os, "sched_setaffinity"):
        cores, usable = sorted(os.sched_getaffinity(0)), thread_count()
        first = seat.place * usable // seat.neighbours
        os.sched_setaffinity(0, cores[first : first + max(usable // seat.neighbours, 1)])


def _listen_only_at(seat: Seat) -> None:
    """Gloo and NCCL take their interface from the environment. A cluster may choose its own."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == seat.host for address in addresses):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                if isinstance(seat.store, str) or variable not in os.environ:
                    os.environ[variable] = interface
