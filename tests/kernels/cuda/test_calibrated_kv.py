import pytest
import torch

from fleetwing.kernels.cuda import bind_kernels
from fleetwing.ops.op import REFERENCES, using
from fleetwing.ops.quantized import dense, quantize
from fleetwing.ops.rope import Heads
from fleetwing.platforms.conformance.cases import CASES, CaseInputs
from tests.checkpoints.kv_scales import STYLES, calibrated
from tests.kernels.cuda.test_compile import without_gpu

OP = "prepare_heads_calibrated"


@pytest.mark.parametrize(("dim", "kind"), [(128, Heads()), (80, Heads(gated=True, stored=1))])
def test_codes_and_scales_equal_the_references(gpu, random, dim, kind):
    heads, kv_heads = 5, 5
    qkv = random(4, ((1 + kind.gated) * heads + kind.stored * kv_heads) * dim, std=3)
    qkv[0, -1], qkv[1, -1] = torch.nan, torch.inf
    slots = torch.tensor([7, 2, 8, 1], dtype=torch.int32, device=gpu.device)
    # From saturated codes to subnormal ones.
    scales = torch.logspace(-3, 3, 2 * kv_heads, device=gpu.device).view(kv_heads, 2)
    before = random(9, kv_heads, 2, dim)
    got, wanted = quantize(before, "fp8"), quantize(before, "fp8")
    rest = slots, slots, None, None, None, kind, scales

    q = bind_kernels(gpu)[OP](qkv, got, *rest)

    assert torch.equal(q, REFERENCES[OP](qkv, wanted, *rest))
    torch.testing.assert_close(dense(got), dense(wanted), rtol=0, atol=0, equal_nan=True)
    assert dense(got)[[7, 2], -1, 1].isnan().all()


def test_the_conformance_case_passes(gpu, dtype):
    with using(bind_kernels(gpu)):
        got = CASES[OP](CaseInputs(5, dtype, gpu.device))()

    torch.testing.assert_close(got, CASES[OP](CaseInputs(5, dtype, gpu.device))())


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for the GPU at hand")
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_that_write_the_cache_compile(capability):
    compiled = without_gpu("compile_cases", capability, OP, ["store_kv"])

    assert set(compiled.split()) == {"_rope_and_store", "_store_kv"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for the driver")
def test_no_request_needs_a_kernel_that_start_up_left_out(tmp_path):
    calibrated(tmp_path, *STYLES["by head"], head_dim=64, max_position_embeddings=1024)
    options = {"load_format": "auto", "kv_cache_dtype": "fp8"}
    options |= {"max_num_seqs": 3, "max_num_batched_tokens": 100}

    assert without_gpu("late_kernels", 90, tmp_path, [options]) == ""
