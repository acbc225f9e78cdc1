import pytest


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests import tiny

    return tiny.build(tmp_path_factory.mktemp("llama"))
