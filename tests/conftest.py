"""Fixtures for the real servers. Under CI, a test may skip only without the public data or git history."""

import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests.support.machine import NO_DATA, NO_HISTORY

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

UNDER_CI = os.environ.get("CI", "").lower() in ("true", "1")
SERVER_FIXTURES = {"kafka", "redis", "backend", "embedded", "start_exporter", "demo"}
SLOW_RELEASED = {"test_exit_codes.py", "test_running.py"}
"""The tests in released/ also run on the released commit, which does not know the marker."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that uses a server is slow without saying so; `make test-fast` leaves it out."""
    for item in items:
        if SERVER_FIXTURES.intersection(item.fixturenames) or item.path.name in SLOW_RELEASED:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    if UNDER_CI and report.skipped and not any(why in str(report.longrepr) for why in (NO_DATA, NO_HISTORY)):
        report.outcome = "failed"
        report.longrepr = f"skipped under CI: {report.longrepr}"
    return report


@pytest.fixture
def name():
    """A prefix for topics and groups that no other test uses."""
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """The run's one real Kafka broker, shared by all test processes: never stop or freeze it."""
    from tests.support.kafka import shared_kafka

    with shared_kafka(tmp_path_factory) as backend:
        yield backend


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    from tests.support.redis import RedisServer

    with RedisServer(tmp_path_factory.mktemp("redis")) as backend:
        yield backend


@pytest.fixture
def embedded():
    from tests.support.embedded import Embedded

    with Embedded() as backend:
        yield backend


@pytest.fixture(params=["kafka", "redis"])
def backend(request):
    """Each real broker in turn. Narrow it with `parametrize("backend", [...], indirect=True)`.

    A backend has `settings`, `config` (its section as TOML) and `create_topic(name, partitions)`.
    """
    return request.getfixturevalue(request.param)


@pytest.fixture
async def broker(backend):
    async with backend.settings.connect() as connected:
        yield connected


@pytest.fixture
def start_exporter(tmp_path):
    """Start real exporter processes from TOML text; they are stopped when the test ends."""
    from tests.support.exporter import exporters

    with exporters(tmp_path) as start:
        yield start
