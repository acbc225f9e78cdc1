"""Whether a request's result is the same to the bit in any traffic, as --deterministic promises."""

import logging
from collections.abc import Callable

from fleetwing.core.errors import ConfigError
from fleetwing.layers.mesh import Mesh
from fleetwing.models.model import Model
from fleetwing.ops.op import is_built_in
from fleetwing.platforms import Platform

log = logging.getLogger(__name__)


def check_deterministic(platform: Platform, mesh: Mesh, impl: str) -> None:
    """Refuse --deterministic for a cause that is known before the weights are loaded."""
    if obstacle := _obstacle(platform, mesh, impl):
        raise _refusal(obstacle)


def settle_deterministic(
    asked: bool | None,
    platform: Platform,
    mesh: Mesh,
    model: Model,
    all_gather: Callable[[str | None], list[str | None]],
) -> None:
    """After warm-up, which shows the kernels that the model takes: turn the mode on, or refuse it.

    Unless it was `asked` for or against, it is on wherever it holds already.
    """
    if asked is False:
        return
    if obstacle := next(filter(None, all_gather(_obstacle(platform, mesh, model.impl))), None):
        if asked:
            raise _refusal(obstacle)
        return
    if model.pooler:
        model.pooler.one_by_one = True
    log.info("Deterministic: a greedy or seeded request gets the same result in any traffic.")


def _obstacle(platform: Platform, mesh: Mesh, impl: str) -> str | None:
    if obstacle := platform.batch_variance():
        return obstacle
    own = sorted(name for name, kernel in platform.ops.items() if not is_built_in(kernel))
    if own and is_built_in(platform.batch_variance):
        return f"the {platform.name} platform does not declare its {own[0]} batch-invariant"
    if impl != "native":
        return "the model runs on Transformers' code, whose sums depend on the batch"
    if mesh.replicas > 1:
        return "replicas that share experts add up their results in an order that varies"
    if mesh.size > 1 and not mesh.communicator.fixed_order:
        return "the all-reduce of more than two ranks adds in an order that varies"
    return None


def _refusal(obstacle: str) -> ConfigError:
    return ConfigError(f"--deterministic cannot be kept: {obstacle}.", fix="Leave out that flag.")
