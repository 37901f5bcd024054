import pytest


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    import tiny

    return tiny.model(tmp_path_factory.mktemp("model"))
