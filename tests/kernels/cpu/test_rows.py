"""Norms, activations and tables."""

import pytest
import torch

from fleetwing.ops.activation import gated
from fleetwing.ops.norm import Norm, rms_norm
from fleetwing.ops.op import using
from fleetwing.ops.pointwise import activate, add, cap_logits, layer_norm, scaled
from fleetwing.ops.table import copy_rows, embed, lookup, take_rows
from tests.kernels.cpu.cases import BF16, F16, F32, TOLERANCE, assert_near, variants


def capped(x, scale, cap):
    x = x.clone()
    cap_logits(x, scale, cap)
    return x


@pytest.mark.parametrize(
    ("cpu", "dtype"), variants(best=[(F32,), (BF16,)], others=[(BF16,)], portable=[(F16,)])
)
@pytest.mark.parametrize("shape", [(1, 6), (300, 70), (3, 2, 1030)])
def test_row_ops_match(cpu, dtype, shape):
    x, y = (3 * torch.randn(2, *shape) + 1).to(dtype)
    weight, bias = torch.randn(2, shape[-1]).to(dtype)
    calls = [
        (rms_norm, x, Norm(weight, 1e-5, 1.0)),
        (rms_norm, x, Norm(None, 0.5)),
        (layer_norm, x, weight, bias, 1e-5),
        (add, x, y),
        (scaled, x, 0.3),
        (capped, x, 0.5, 2.0),
        (capped, x, 0.5, 0.0),
        *((op, x, name) for op in (gated, activate) for name in ("silu", "gelu", "gelu_tanh")),
    ]
    for op, *arguments in calls:
        with using(cpu.ops):
            got = op(*arguments)

        wanted = op(*(a.float() if torch.is_tensor(a) else a for a in arguments))
        assert got.dtype == dtype
        assert_near(got, wanted, TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_activations_hold_at_the_extremes(cpu, name):
    x = torch.tensor([[-1e9, -200, -88, -20, -1e-20, 0, 1e-20, 20, 88, 200, 1e9, torch.nan]])

    with using(cpu.ops):
        got = activate(x, name)

    torch.testing.assert_close(got, activate(x, name), equal_nan=True)


def test_tables_are_read_exactly(cpu):
    table, x = torch.randint(-99, 99, (5, 9)).int(), torch.randn(9, 7).to(BF16)
    rows, columns = torch.tensor([[4, 0, 2, 2], [8, 0, 3, 3]]).int()
    out = torch.empty(4, 7, dtype=BF16)

    with using(cpu.ops):
        found, embedded = lookup(table, rows, columns), embed(columns + 1, x)
        take_rows(x, columns, out)

    assert torch.equal(found, table[rows, columns])
    assert torch.equal(out, x[columns])
    assert torch.equal(embedded[1:], x[columns[1:] + 1])
    assert embedded[0].isnan().all()


@pytest.mark.parametrize(
    "change", [torch.clone, torch.Tensor.float, lambda x: x.mT.contiguous().mT]
)
def test_rows_are_copied_exactly_and_no_further(cpu, change):
    x, out = torch.randn(3, 7).to(BF16), torch.ones(5, 7, dtype=BF16)

    with using(cpu.ops):
        copy_rows(change(x), out[:3])

    assert torch.equal(out[:3], x)
    assert out[3:].eq(1).all()
