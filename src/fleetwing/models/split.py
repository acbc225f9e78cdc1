"""Says which counts of ranks a model can be split among, when the one asked for will not do."""

from collections.abc import Callable
from dataclasses import replace

from fleetwing.core.errors import ConfigError
from fleetwing.layers.mesh import Indivisible, Mesh

MOST_RANKS = 64  # That are suggested.


def check_stages(mesh: Mesh, layers: int) -> None:
    if mesh.stages > layers:
        raise ConfigError(
            f"--pipeline-parallel-size is {mesh.stages}, but the model has {layers} layers.",
            fix=f"Use at most {layers}.",
        )


def indivisible(error: Indivisible, mesh: Mesh, lay_out: Callable[[Mesh], object]) -> ConfigError:
    """`lay_out` builds the model without weights, or raises Indivisible."""

    def divides(size: int) -> bool:
        try:
            lay_out(replace(mesh, rank=0, size=size, stage=0, stages=1))
        except Indivisible:
            return False
        return True

    sizes = [1, *filter(divides, range(2, MOST_RANKS + 1))]
    return ConfigError(
        f"--tensor-parallel-size {mesh.size} does not divide the model's {error}.",
        fix=f"Use one of {', '.join(map(str, sizes))}, or --pipeline-parallel-size.",
    )
