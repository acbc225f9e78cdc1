"""Reading and writing the device's tables."""

from torch import Tensor

from fleetwing.ops.op import op
from fleetwing.ops.quantized import Rows, dense


@op
def lookup(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """table[rows[i], columns[i]] for each i. All three are int32."""
    return table[rows, columns]


@op
def scatter(table: Tensor, updates: Tensor) -> None:
    """Write `updates`, which is [rows, columns, values] laid end to end. No place comes twice."""
    rows, columns, values = updates.view(3, -1)
    table[rows, columns] = values


@op
def take_rows(x: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """x[index], written to `out` if that is given."""
    return x[index] if out is None else out.copy_(x[index])


@op
def put_rows(table: Tensor, index: Tensor, x: Tensor) -> None:
    """table[index] = x. A row that is named twice may get either value, or a mix."""
    table[index] = x


@op
def copy_rows(x: Tensor, out: Tensor) -> None:
    """An op, because a platform may be able to capture nothing else."""
    out.copy_(x)


@op
def embed(ids: Tensor, weight: Rows) -> Tensor:
    """[tokens] -> [tokens, hidden]. Apart from `take_rows`, since a platform may pack `weight`."""
    return dense(weight[ids])
