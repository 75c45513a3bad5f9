"""Reads the state of each context of `client.toml`, for the views that cover all clusters."""

from typing import NamedTuple

from geowatch.api.client import Client
from geowatch.api.endpoint import context_names, find_endpoint
from geowatch.api.state import State
from geowatch.errors import BadInput

TIMEOUT_SECONDS = 10
"""An exporter that needs longer counts as unreachable, so that it cannot hold up the others."""


class ClusterState(NamedTuple):
    cluster: str | None
    """The exporter's own name."""
    state: State
    """It has every verdict, but not the groups' partitions."""


def configured_names() -> list[str]:
    if not (names := context_names()):
        raise BadInput("client.toml has no context: add a [contexts.NAME] section for each cluster.")
    return names


async def read_context(name: str) -> ClusterState:
    async with Client(find_endpoint(context=name), TIMEOUT_SECONDS) as client:
        identity = await client.whoami()
        return ClusterState(identity.cluster, await client.state(max_partitions=0))
