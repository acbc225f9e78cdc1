import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def release_memory():
    """The workers share one GPU, so none may keep what a finished test has cached."""
    yield
    gc.collect()
    torch.cuda.empty_cache()
