import pytest

from tests.support.registry import StubRegistry


@pytest.fixture
def registry():
    with StubRegistry() as stub:
        yield stub
