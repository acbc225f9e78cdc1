import pytest
import torch

from fleetwing.kernels.cuda import bind_kernels
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from tests.kernels.cuda.reference import assert_close, both, widen


def integers(gpu, values):
    return torch.tensor(values, dtype=torch.int32, device=gpu.device)


@pytest.mark.parametrize("shape", [(1, 4096), (7, 3, 80), (5, 1111)])
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(gpu, random, shape, weighted):
    x = random(*shape[:-1], shape[-1] + 8)[..., :-8]

    assert_close(*both(gpu, "rms_norm", x, Norm(random(shape[-1]) if weighted else None, 0.1, 1.0)))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_gated(gpu, random, activation):
    assert_close(*both(gpu, "gated", random(3, 2 * 1100, std=3), activation))


@pytest.mark.parametrize(
    ("dim", "rotary", "normed"), [(128, 128, True), (80, 24, True), (96, 96, False), (24, 0, False)]
)
def test_rope_and_store(gpu, random, dim, rotary, normed):
    heads, kv_heads = 15, 3
    cache = random(9, kv_heads, 2, dim)
    norms = [Norm(random(dim), 1e-3, 1.0) for _ in range(2 * normed)]
    rope = random(50, rotary).float() if rotary else None
    args = random(4, (heads + 2 * kv_heads) * dim), cache, integers(gpu, [7, 2, 8, 1])
    args += (integers(gpu, [0, 49, 5, 5]), rope, *norms)
    wide = widen(args)

    assert_close(bind_kernels(gpu)["rope_and_store"](*args), REFERENCES["rope_and_store"](*wide))
    assert_close(cache, wide[1])


def test_store_kv(gpu, random):
    args = random(3, 4, 24).transpose(0, 1), random(4, 3, 40)[..., :24], random(9, 3, 2, 24)
    args += (integers(gpu, [7, 2, 8, 1]),)
    wide = widen(args)

    bind_kernels(gpu)["store_kv"](*args)
    REFERENCES["store_kv"](*wide)

    assert torch.equal(args[2].float(), wide[2])


@pytest.mark.parametrize("name", ["embed", "take_rows"])
def test_gathering_rows(gpu, random, name):
    args = [random(9, 1100), integers(gpu, [8, 0, 8])]

    got, want = both(gpu, name, *(args[::-1] if name == "embed" else args))

    assert torch.equal(got.float(), want)


def test_scatter_and_lookup(gpu):
    table = integers(gpu, [[0] * 700] * 3)
    places = torch.randperm(2100)[:1500].to(gpu.device, torch.int32)
    rows, columns = places // 700, places % 700

    bind_kernels(gpu)["scatter"](table, torch.cat([rows, columns, places + 1]))

    assert table.count_nonzero() == 1500
    assert torch.equal(table[rows, columns], places + 1)
    assert torch.equal(bind_kernels(gpu)["lookup"](table, rows, columns), places + 1)


def test_log_softmax_is_the_same_at_any_alignment(gpu):
    logits = 4 * torch.randn(1, 9001, device=gpu.device).repeat(3, 1)
    logits[:, 100:5000] = -torch.inf

    got = bind_kernels(gpu)["log_softmax"](logits)

    torch.testing.assert_close(got, logits.double().log_softmax(-1).float())
    assert torch.equal(got[0], got[1]) and torch.equal(got[0], got[2])


def test_apply_masks(gpu):
    masks = torch.randint(-(2**31), 2**31, (2, 157), dtype=torch.int32, device=gpu.device)
    args = torch.randn(3, 5001, device=gpu.device), integers(gpu, [2, 0]), masks
    wide = widen(args)

    bind_kernels(gpu)["apply_masks"](*args)
    REFERENCES["apply_masks"](*wide)

    assert torch.equal(args[0], wide[0])
    assert args[0][1].isfinite().all()
