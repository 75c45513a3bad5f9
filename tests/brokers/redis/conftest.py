import contextlib

import pytest

from geowatch.brokers import BrokerSettings


@pytest.fixture
def backend(redis):
    return redis


@pytest.fixture
def client(redis):
    with redis.client() as plain:
        yield plain


@pytest.fixture
async def connect(request):
    """Brokers with settings of their own, on the shared server unless `url` names another."""
    async with contextlib.AsyncExitStack() as stack:

        def connected(**settings):
            if "url" not in settings:
                settings["url"] = request.getfixturevalue("redis").url
            broker = BrokerSettings.model_validate({"redis": settings}).connect()
            stack.push_async_callback(broker.close)
            return broker

        yield connected
