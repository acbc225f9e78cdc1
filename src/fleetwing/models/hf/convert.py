"""Puts our layers in the place of a weightless model's own, as a recipe says."""

import logging
import re
from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor, nn

from fleetwing.layers.attention import qkv_linear
from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.experts import ExpertStack
from fleetwing.layers.linear import Linear
from fleetwing.layers.mlp import Mlp
from fleetwing.layers.norm import make_norm
from fleetwing.layers.sharded_linear import GatheredLinear, SplitInputLinear, output_linear
from fleetwing.layers.spec import AttentionSpec, ExpertsSpec, MlpSpec, NormSpec
from fleetwing.layers.weights import Target, Weights
from fleetwing.models.hf import hook, modules
from fleetwing.models.hf.passes import Scoring, Unconvertible
from fleetwing.models.hf.probes import embedding_scale, norm_of
from fleetwing.models.hf.skeleton import HfModel, text_modules
from fleetwing.models.hf.stages import keep_stage
from fleetwing.models.hf.study import HEAD_NORMS, MLP, QKV, Recipe
from fleetwing.ops.norm import Norm

log = logging.getLogger(__name__)
STYLES = {
    "colwise": "colwise",
    "local_colwise": "colwise",
    "colwise_rep": "colwise_rep",
    "colwise_gather_output": "colwise_rep",
    "packed_colwise": "packed_colwise",
    "local_packed_colwise": "packed_colwise",
    "rowwise": "rowwise",
    "local_rowwise": "rowwise",
    "rowwise_rep": "rowwise_rep",
    "rowwise_split_input": "rowwise_rep",
    "packed_rowwise": "packed_rowwise",
}


def style_of(plan: dict[str, str], name: str) -> str:
    """How a linear may be split. A whole copy on each rank is right for any other."""
    return STYLES.get(plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name), ""), "replicate")


class Conversion:
    def __init__(self, model: HfModel, recipe: Recipe, weights: Weights) -> None:
        self.model, self.weights = model, weights
        mesh, text = weights.mesh, model.config.get_text_config()
        if mesh.size > 1 and isinstance(heads := getattr(text, "num_attention_heads", None), int):
            mesh.shard(0, heads, "attention heads")
            mesh.kv_shard(getattr(text, "num_key_value_heads", None) or heads)
        if mesh.stages > 1:
            keep_stage(model, recipe.tuples, weights)
        self.link = hook.attach(model)
        self.link.mesh = mesh
        self.swaps: list[tuple[str, str, str]] = []  # The kind, the name, and what was found.
        self._plan = getattr(model, "tp_plan", None) or {}
        self._modules = text_modules(model)
        self._uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        self.vocabulary = self._swap_vocabulary()
        for kind, names, make in (
            ("attention", recipe.attention, partial(self._attention, recipe)),
            ("MLP", recipe.mlps, partial(self._mlp, recipe)),
            ("experts", recipe.experts, partial(self._experts, recipe)),
            ("linear", recipe.linears, self._linear),
            ("norm", recipe.norms, self._norm),
        ):
            for name in [name for name in self._modules if name in names]:
                if self._is_plain(old := self._modules[name]) and (made := make(name, old)):
                    self._swap(kind, name, *made)
        for module in self._modules.values():
            _steady_rope(module)

    def report(self) -> None:
        for kind, name, found in self.swaps:
            log.debug(f"Replaced {kind} {name}: {found}")
        counts = Counter(kind for kind, _, _ in self.swaps)
        log.info("Replaced modules: " + ", ".join(f"{n} {kind}" for kind, n in counts.items()))

    def _is_plain(self, module: nn.Module) -> bool:
        """Its parameters are shared with no other, and none is kept in a wider dtype."""
        return all(
            self._uses[p] == 1 and p.dtype == self.weights.dtype for p in module.parameters()
        )

    def _swap(self, kind: str, name: str, new: nn.Module, found: str) -> None:
        for inner, _ in self._modules[name].named_modules(prefix=name):
            self._modules.pop(inner, None)
        self.model.set_submodule(name, new)
        self.swaps.append((kind, name, found))

    def _swap_vocabulary(self) -> Vocabulary:
        table, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        names = {module: name for name, module in self._modules.items()}
        if type(head) is not nn.Linear or not isinstance(table, nn.Embedding):
            raise Unconvertible("its embedding or its output head is of an unknown kind")
        if head.weight.shape != table.weight.shape or len(table.state_dict()) != 1:
            raise Unconvertible("its embedding and its output head differ in shape")
        tied, bias = head.weight is table.weight, head.bias is not None
        size, hidden = head.weight.shape
        ends = names[table], None if tied else names[head]
        sees = hasattr(self.model.base_model, "get_image_features")  # Each stage reads the images.
        vocabulary = Vocabulary(self.weights, size, hidden, *ends, bias, embeds=sees)
        targets = self.weights.targets
        if tied and f"{names[table]}.bias" in targets:
            targets[f"{names[head]}.bias"] = targets.pop(f"{names[table]}.bias")
        elif tied and bias:
            self.weights.leave(names[head])
        scale = embedding_scale(table)
        rows = modules.Table(vocabulary, head.weight.shape, self.weights.dtype, self.weights.device)
        embedding = modules.SwappedEmbedding(rows, self.link, scale)
        self._swap("embedding", names[table], embedding, f"scale {scale:g}")
        deferred = modules.DeferredHead(head, self.link)
        self._swap("head", names[head], deferred, "tied" if tied else "untied")
        return vocabulary

    def _attention(self, recipe: Recipe, name: str, old: Any) -> tuple[nn.Module, str] | None:
        rotates, capped = recipe.attention[name]
        specs = {part: norm_of(getattr(old, part)) for part in HEAD_NORMS if hasattr(old, part)}
        if None in specs.values():
            return None
        norms = [
            make_norm(self.weights, f"{name}.{part}", old.head_dim, spec)
            for part, spec in specs.items()
            if spec
        ]
        q, k, o, size = old.q_proj, old.k_proj, old.o_proj, old.head_dim
        counts = q.out_features // size, k.out_features // size
        shape = AttentionSpec(*counts, size, None, qkv_bias=q.bias is not None)
        qkv, _, kv_heads = qkv_linear(self.weights, name, q.in_features, shape)
        sizes = o.in_features, o.out_features
        out = output_linear(self.weights, f"{name}.o_proj", *sizes, o.bias is not None)
        kv_shape = kv_heads, size
        softcap = old.attn_logit_softcapping if capped else 0.0
        new = modules.SwappedAttention(
            self.link, qkv, out, kv_shape, norms, rotates, Scoring(old.scaling, softcap)
        )
        return new, self._styles(name, (*QKV, "o_proj"))

    def _mlp(self, recipe: Recipe, name: str, old: Any) -> tuple[nn.Module, str]:
        up = old.up_proj
        spec = MlpSpec(up.out_features, recipe.mlps[name], up.bias is not None)
        mlp = Mlp(self.weights, name, up.in_features, spec)
        return modules.SwappedMlp(mlp), f"{spec.activation}, {self._styles(name, MLP)}"

    def _experts(self, recipe: Recipe, name: str, old: Any) -> tuple[nn.Module, str]:
        count, hidden, width = old.down_proj.shape
        spec = ExpertsSpec(count, 0, width, False, recipe.experts[name])
        stack = ExpertStack(self.weights, name, hidden, spec)
        targets = self.weights.targets
        for stacked, parts in (("gate_up_proj", MLP[:2]), ("down_proj", MLP[2:])):
            pieces = [targets.pop(f"{name}.{i}.{p}.weight") for i in range(count) for p in parts]
            shape = tuple(getattr(old, stacked).shape)
            targets[f"{name}.{stacked}"] = Target(
                shape, partial(_put_pieces, pieces), None, pieces[0].matrix
            )
        return modules.SwappedExperts(stack), f"{count} with {spec.activation}"

    def _linear(self, name: str, old: Any) -> tuple[nn.Module, str]:
        transposed = not isinstance(old, nn.Linear)  # GPT-2's Conv1D.
        outputs, inputs = old.weight.shape[::-1] if transposed else old.weight.shape
        routes = re.search(r"(^|[._])(gate|router)(\.|$)", name)
        precision: Any = "exact" if routes else "any"
        weights, style, bias = self.weights, style_of(self._plan, name), old.bias is not None
        # The model's own code, around it, expects whole tensors.
        dim = int("rowwise" in style)
        count = (outputs, inputs)[dim]
        splits = style != "replicate" and not routes and count % weights.mesh.size == 0
        if not (shard := weights.mesh.shard(dim, count, name) if splits else None):
            linear = Linear(weights, inputs, {name: outputs}, bias, precision)
        elif dim:
            linear = SplitInputLinear(weights, name, outputs, bias, shard)
        else:
            linear = GatheredLinear(weights, name, inputs, bias, shard)
        if transposed:
            target = weights.targets[f"{name}.weight"]
            weights.targets[f"{name}.weight"] = Target(
                (inputs, outputs), lambda w: target.put(w.t()), None, target.matrix
            )
        return modules.SwappedLinear(old, linear, style), style

    def _norm(self, name: str, old: Any) -> tuple[nn.Module, str] | None:
        spec: NormSpec | None = norm_of(old)
        if spec is None or old.state_dict().keys() - {"weight"}:
            return None
        if "weight" not in dict(old.named_parameters()):
            return None if old.state_dict() else (_weightless(old, spec), "weightless")
        norm = make_norm(self.weights, name, len(old.weight), spec)
        return modules.SwappedNorm(old, norm), "1 + weight" if spec.offset else "weight"

    def _styles(self, name: str, parts: tuple[str, ...]) -> str:
        return ", ".join(f"{part} {style_of(self._plan, f'{name}.{part}')}" for part in parts)


def _weightless(old: nn.Module, spec: NormSpec) -> nn.Module:
    return modules.SwappedNorm(old, Norm(None, spec.eps))


def _put_pieces(pieces: list[Target], stacked: Tensor) -> None:
    for piece, rows in zip(pieces, stacked.reshape(len(pieces), *pieces[0].shape), strict=True):
        piece.put(rows)


def _steady_rope(module: Any) -> None:
    """Stop it from reading the largest position. Our context ends before its angles would move."""

    def steady(kind: str) -> str:
        return "default" if "dynamic" in kind or kind == "longrope" else kind

    kinds = getattr(module, "rope_type", None)
    if isinstance(kinds, str):
        module.rope_type = steady(kinds)
    elif isinstance(kinds, dict):
        module.rope_type = {layer: steady(kind) for layer, kind in kinds.items()}
