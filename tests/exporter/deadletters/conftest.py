import pytest

from tests.support.letters import Scene


@pytest.fixture
def scene(backend, name, tmp_path):
    return Scene(backend, name, tmp_path).create()
