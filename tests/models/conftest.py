import logging

import pytest


@pytest.fixture
def log(caplog):
    """What Fleetwing logs, whether or not an earlier test gave it a handler of its own."""
    logger = logging.getLogger("fleetwing")
    propagate, logger.propagate = logger.propagate, True
    with caplog.at_level(logging.DEBUG, "fleetwing"):
        yield caplog
    logger.propagate = propagate
