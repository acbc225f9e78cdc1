"""Workers as Ray actors. Ray places them and ends them; steps go over connections of our own."""

import contextlib
import importlib.util
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from fleetwing.core.config import Config, ParallelConfig
from fleetwing.core.errors import ConfigError
from fleetwing.engine.ranks.messages import Seat
from fleetwing.engine.ranks.supervisor import limit_reads
from fleetwing.engine.ranks.worker import Worker

PLACEMENT_TIMEOUT = 60  # Seconds.
OWN_TOKEN = secrets.token_hex(32)  # For our own clusters. Ray reads a token once in a process.


class Actor:
    def listen(self, key: bytes, hosts_store: bool) -> tuple[str, int, int]:
        """The node's address, the port for the engine, and any port for the ranks to meet at."""
        import ray

        host = ray.util.get_node_ip_address()
        self._listener = Listener((host, 0), authkey=key)
        self._store = socket.create_server((host, 0)) if hosts_store else None
        port = self._listener.address[1]
        return host, int(port), self._store.getsockname()[1] if self._store else 0

    def run(self) -> None:
        connection = None
        while connection is None:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                connection = self._listener.accept()
        self._listener.close()
        _socket_of(connection).close()
        Worker(connection, self._store.detach() if self._store else None).run()


class RayActors:
    def __init__(self) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ConfigError("Ray is not installed.", fix="Run: pip install 'fleetwing[ray]'")
        self._actors: list[Any] = []
        self._placement: Any = None
        self._connected = False  # By us, and so for us to disconnect.
        self._folder: str | None = None  # Of a cluster of our own.

    def launch(self, config: Config) -> list[tuple[socket.socket, Seat]]:
        self._connect(config.parallel)
        import ray

        device = config.device.device
        if device == "auto":
            device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
        if ":" in device:
            raise ConfigError(
                f"--device is {device}, but Ray chooses each rank's device.",
                fix=f"Use --device {device.partition(':')[0]}.",
            )
        on_gpus, key = device == "cuda", secrets.token_bytes(32)
        self._place(config.parallel, on_gpus)
        listening = [actor.listen.remote(key, not i) for i, actor in enumerate(self._actors)]
        try:
            found = ray.get(listening, timeout=PLACEMENT_TIMEOUT)
        except ray.exceptions.RayError as error:
            raise ConfigError(
                f"Ray cannot start the ranks: {error}",
                fix="Check that every node has the same Fleetwing, Ray and Python.",
            ) from None
        hosts, store, workers = [host for host, *_ in found], (found[0][0], found[0][2]), []
        for rank, (host, port, _) in enumerate(found):
            self._actors[rank].run.remote()
            place = hosts[:rank].count(host)
            index = 0 if on_gpus else place  # Ray shows an actor its own GPU alone.
            seat = Seat(host, place, hosts.count(host), device, index, store)
            workers.append((connect_to_rank(rank, host, port, key), seat))
        return workers

    def how_it_ended(self, rank: int) -> str:
        return "has ended or cannot be reached"

    def stop(self) -> None:
        ray = sys.modules.get("ray")
        if ray and ray.is_initialized():
            for actor in self._actors:
                ray.kill(actor)
            if self._placement:
                ray.util.remove_placement_group(self._placement)
            if self._connected:
                ray.shutdown()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _connect(self, config: ParallelConfig) -> None:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            if config.ray_address:
                raise ConfigError(
                    "This program is connected to Ray already.", fix="Leave out --ray-address."
                )
            return
        self._connected = True
        address = config.ray_address or os.environ.get("RAY_ADDRESS") or _started_here()
        if not address:
            return self._start_own_cluster(config.world_size)
        import ray

        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise ConfigError(
                f"Ray's cluster at {address} cannot be joined: {error}", fix="Check `ray status`."
            ) from None

    def _start_own_cluster(self, ranks: int) -> None:
        """One node, on loopback, that sends nothing anywhere."""
        self._folder = folder = tempfile.mkdtemp(prefix="fleetwing-ray-")
        # Even with its statistics off, Ray asks each cloud's metadata service which one it is on,
        # unless it finds this file in its home.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        ours = {"env_vars": {"HOME": str(Path.home())}}
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        quiet["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or OWN_TOKEN
        with _environment(HOME=folder, PYTHONPATH=os.pathsep.join(sys.path), **quiet):
            import ray

            ray.init(
                "local",
                num_cpus=ranks,
                object_store_memory=2**27,
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env=ours,
            )

    def _place(self, config: ParallelConfig, on_gpus: bool) -> None:
        """A stage is one bundle, which Ray never divides between nodes."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        size, stages = config.tensor_parallel_size, config.pipeline_parallel_size
        unit = "GPU" if on_gpus else "CPU"
        counts = [int(node["Resources"].get(unit, 0)) for node in ray.nodes() if node["Alive"]]
        need = f"{stages} stage(s) of {size} {unit}(s), each stage within one node"
        if sum(count // size for count in counts) < stages:
            raise ConfigError(
                f"Ray's nodes have {', '.join(map(str, counts))} {unit}s: too few for {need}.",
                fix="Add nodes, or change --tensor-parallel-size and --pipeline-parallel-size.",
            )
        self._placement = ray.util.placement_group([{unit: size}] * stages, "PACK")
        if not self._placement.wait(PLACEMENT_TIMEOUT):
            raise ConfigError(
                f"Ray has found no room in {PLACEMENT_TIMEOUT} seconds for {need}.",
                fix="See what else uses the cluster, with `ray status`.",
            )
        # At Ray's usual niceness of 15, any busy process starves a rank, and the others wait.
        priority = {"env_vars": {"RAY_worker_niceness": "0"}}
        gpus = int(on_gpus)
        kind: Any = ray.remote(num_gpus=gpus, num_cpus=1 - gpus, runtime_env=priority)(Actor)
        for rank in range(config.world_size):
            bundle = PlacementGroupSchedulingStrategy(self._placement, rank // size)
            self._actors.append(kind.options(scheduling_strategy=bundle).remote())


def connect_to_rank(rank: int, host: str, port: int, key: bytes) -> socket.socket:
    """As `multiprocessing.connection.Client` does, which would wait for ever."""
    try:
        handle = socket.create_connection((host, port), PLACEMENT_TIMEOUT)
        handle.settimeout(None)
        limit_reads(handle, PLACEMENT_TIMEOUT)
        with Connection(handle.detach()) as connection:
            answer_challenge(connection, key)
            deliver_challenge(connection, key)
            return _socket_of(connection)
    except (OSError, EOFError, AuthenticationError) as error:
        silent = isinstance(error, TimeoutError | BlockingIOError)
        cause = f"no answer in {PLACEMENT_TIMEOUT} seconds" if silent else repr(error)
        raise ConfigError(
            f"Rank {rank} cannot be reached at {host}:{port}: {cause}.",
            fix="Let the nodes reach each other on every TCP port, and check `ray status`.",
        ) from None


def _started_here() -> str | None:
    """The address that `ray start` has left on this machine."""
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    note = Path(folder, "ray", "ray_current_cluster")
    return note.read_text().strip() if note.exists() else None


def _socket_of(connection: Connection) -> socket.socket:
    """A second handle on it. From now on, small messages leave at once."""
    handle = socket.socket(fileno=os.dup(connection.fileno()))
    handle.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return handle


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    """Ray's processes can be given settings only through the environment of their parent."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
