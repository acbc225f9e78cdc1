"""Holds a twin to its op's reference, which gets the same values in float32."""

import torch
from torch.utils._pytree import tree_map_only

from fleetwing.kernels.cuda import twins
from fleetwing.ops.op import REFERENCES

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def widen(tree):
    return tree_map_only(
        torch.Tensor,
        lambda t: t.to(torch.float32 if t.is_floating_point() else t.dtype, copy=True),
        tree,
    )


def assert_close(got, want, dtype=None):
    """Row by row, so that one wrong row cannot hide among right ones."""
    assert got.shape == want.shape
    error = (got.float() - want).norm(dim=-1) / want.norm(dim=-1).clamp(min=1e-20)
    assert error.max() < TOLERANCE[dtype or got.dtype]


def both(card, name, *args, **options):
    wide_args, wide_options = widen((args, options))
    return twins(card)[name](*args, **options), REFERENCES[name](*wide_args, **wide_options)
