import pytest

from tests.support.pipeline import Pipeline


@pytest.fixture
def pipeline(backend, broker, name):
    """Its topics are yet to be created."""
    return Pipeline(backend, broker, name)
