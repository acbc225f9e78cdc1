import os

# Torch's threads would spin for milliseconds after each op, on the cores that our kernels need.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import pytest
import torch

# Triton reads this as it is imported, which any test may cause.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests import tiny

    return tiny.build(tmp_path_factory.mktemp("llama"))
