import logging

import pytest


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    import tiny

    return tiny.model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def log(caplog):
    logger = logging.getLogger("vllm.kvdock")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
