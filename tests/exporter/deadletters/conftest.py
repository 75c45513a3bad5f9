import pytest

from tests.support.letters import DlqTopics


@pytest.fixture
def scene(backend, name, tmp_path):
    return DlqTopics(backend, name, tmp_path).create()
