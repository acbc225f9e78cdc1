import pytest

from tests.server.live import live_server, tiny_model
from tests.server.scripted import scripted_server


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def live(model):
    with live_server(model.folder, "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted"), max_queued_requests=2) as server:
        yield server


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def stream(request):
    return request.param
