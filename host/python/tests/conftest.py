import pytest
from support import Node

# These need the engines themselves, so they run only when asked for by name.
collect_ignore = ["engines"]


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path / "node") as node:
        yield node
