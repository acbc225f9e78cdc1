import os

import pytest
import torch

# Triton reads this as it is imported, which any test may cause.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests import tiny

    return tiny.build(tmp_path_factory.mktemp("llama"))
