import pytest
import torch

from fleetwing.kernels.cuda import twins
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from tests.kernels.cuda.twin import assert_close, both, widen


def integers(card, values):
    return torch.tensor(values, dtype=torch.int32, device=card.device)


@pytest.mark.parametrize("shape", [(1, 4096), (7, 3, 80), (5, 1111)])
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(card, random, shape, weighted):
    x = random(*shape[:-1], shape[-1] + 8)[..., :-8]

    assert_close(
        *both(card, "rms_norm", x, Norm(random(shape[-1]) if weighted else None, 0.1, 1.0))
    )


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_gated(card, random, activation):
    assert_close(*both(card, "gated", random(3, 2 * 1100, std=3), activation))


@pytest.mark.parametrize(
    ("dim", "rotary", "normed"), [(128, 128, True), (80, 24, True), (96, 96, False), (24, 0, False)]
)
def test_rope_and_store(card, random, dim, rotary, normed):
    heads, kv_heads = 15, 3
    cache = random(9, kv_heads, 2, dim)
    norms = [Norm(random(dim), 1e-3, 1.0) for _ in range(2 * normed)]
    rope = random(50, rotary).float() if rotary else None
    args = random(4, (heads + 2 * kv_heads) * dim), cache, integers(card, [7, 2, 8, 1])
    args += (integers(card, [0, 49, 5, 5]), rope, *norms)
    wide = widen(args)

    assert_close(twins(card)["rope_and_store"](*args), REFERENCES["rope_and_store"](*wide))
    assert_close(cache, wide[1])


def test_store_kv(card, random):
    args = random(3, 4, 24).transpose(0, 1), random(4, 3, 40)[..., :24], random(9, 3, 2, 24)
    args += (integers(card, [7, 2, 8, 1]),)
    wide = widen(args)

    twins(card)["store_kv"](*args)
    REFERENCES["store_kv"](*wide)

    assert torch.equal(args[2].float(), wide[2])


@pytest.mark.parametrize("name", ["embed", "take_rows"])
def test_gathering_rows(card, random, name):
    args = [random(9, 1100), integers(card, [8, 0, 8])]

    got, want = both(card, name, *(args[::-1] if name == "embed" else args))

    assert torch.equal(got.float(), want)


def test_scatter_and_lookup(card):
    table = integers(card, [[0] * 700] * 3)
    places = torch.randperm(2100)[:1500].to(card.device, torch.int32)
    rows, columns = places // 700, places % 700

    twins(card)["scatter"](table, torch.cat([rows, columns, places + 1]))

    assert table.count_nonzero() == 1500
    assert torch.equal(table[rows, columns], places + 1)
    assert torch.equal(twins(card)["lookup"](table, rows, columns), places + 1)


def test_apply_masks(card):
    masks = torch.randint(-(2**31), 2**31, (2, 157), dtype=torch.int32, device=card.device)
    args = torch.randn(3, 5001, device=card.device), integers(card, [2, 0]), masks
    wide = widen(args)

    twins(card)["apply_masks"](*args)
    REFERENCES["apply_masks"](*wide)

    assert torch.equal(args[0], wide[0])
    assert args[0][1].isfinite().all()
