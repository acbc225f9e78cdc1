"""The packers in schemes.py, against what the makers' own code does."""

import hashlib

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.checkpoints.schemes import fp8, pack_awq, pack_gptq


def numbers(bits):
    rows, columns = torch.arange(32)[:, None], torch.arange(64)
    codes = (rows * rows * 7 + columns * (rows + 5) + columns // 3) % 2**bits
    zeros = 1 + (rows * 5 + torch.arange(2) * 3) % (2**bits - 1)
    return codes, zeros, (2.0 ** -(3 + (rows + torch.arange(2)) % 3)).half()


def digest(tensors):
    parts = (tensors[name].contiguous().numpy() for name in ("qweight", "qzeros", "scales"))
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]


def test_awq_is_packed_as_autoawq_packs_it():
    """The digest is of autoawq 0.2.7.post3's WQLinear_GEMM.from_linear, in groups of 32."""
    assert digest(pack_awq(*numbers(4))) == "e9df4627ce7ec505"


@pytest.mark.parametrize(("bits", "theirs"), [(4, "c619b1472789fd4c"), (8, "0341a27b97c51f6a")])
def test_gptq_is_packed_as_autogptq_packs_it(bits, theirs):
    """The digests are of auto-gptq 0.7.1's QuantLinear.pack, with g_idx[i] = 5 * i % 64 // 32."""
    assert digest(pack_gptq(*numbers(bits), bits)) == theirs


def test_fp8_blocks_mean_what_transformers_takes_them_to():
    tensors, ours = fp8(torch.randn(256, 384), (128, 128), "weight_scale_inv")
    saved = {"weight$": tensors["weight"], "weight_scale_inv": tensors["weight_scale_inv"]}

    assert torch.equal(Fp8Dequantize(None).convert(saved)["weight"], ours)
