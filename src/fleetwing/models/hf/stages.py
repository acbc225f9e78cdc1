"""Makes one pipeline stage of a Transformers model.

Every stage runs the model's whole forward pass. Other stages' layers pass their input through.
The stage's first layer takes its input from the stage before, and the placeholder that follows
its last hands on what it is given. So whatever the model does between two layers is done once.
"""

from functools import partial
from typing import Any

from torch import nn

from fleetwing.core.errors import ConfigError
from fleetwing.layers.mesh import Mesh
from fleetwing.layers.weights import Weights
from fleetwing.models.hf.skeleton import HfModel, text_modules
from fleetwing.models.split import check_stages

INPUT = "hidden_states"


class Placeholder(nn.Module):
    def __init__(self, old: nn.Module, results: int | None, sender: Mesh | None) -> None:
        super().__init__()
        # The model's loop may ask a layer for its kind.
        vars(self).update({k: v for k, v in vars(old).items() if isinstance(v, str | int)})
        self._results, self._sender = results, sender

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs[INPUT]
        if self._sender:
            self._sender.peers.send(x)
        return x if self._results is None else (x, *[None] * (self._results - 1))


def keep_stage(model: HfModel, tuples: dict[str, int], weights: Weights) -> None:
    """`tuples` has the modules that answer with a tuple, and its length."""
    mesh, count = weights.mesh, model.config.get_text_config().num_hidden_layers
    lists = {n: m for n, m in text_modules(model).items() if isinstance(m, nn.ModuleList)}
    outermost = [n for n in lists if not any(n.startswith(f"{other}.") for other in lists)]
    found = [name for name in outermost if len(lists[name]) == count]
    if len(found) != 1:
        raise no_stages("its layers are not one list")
    check_stages(mesh, count)
    name, layers, own = found[0], lists[found[0]], mesh.layers(count)
    for index in set(range(count)) - set(own):
        sender = mesh if index == own.stop else None
        layers[index] = Placeholder(layers[index], tuples.get(f"{name}.{index}"), sender)
        weights.leave(f"{name}.{index}")
    if not mesh.first:
        layers[own.start].register_forward_pre_hook(partial(_receive, mesh), with_kwargs=True)


def no_stages(reason: str) -> ConfigError:
    return ConfigError(
        f"This model cannot be divided into stages, since {reason}.",
        fix="Leave out --pipeline-parallel-size, and use --tensor-parallel-size.",
    )


def _receive(mesh: Mesh, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    x = mesh.peers.receive(args[0] if args else kwargs[INPUT])
    return ((x, *args[1:]), kwargs) if args else (args, kwargs | {INPUT: x})
