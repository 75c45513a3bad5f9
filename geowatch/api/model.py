"""The base classes of the API's request and response bodies."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from geowatch.config.section import Scope

Reason = Annotated[str, Field(max_length=500)]

CLUSTER_HEADER = "X-Geowatch-Cluster"
"""Names the cluster that a request is meant for. An exporter with another name answers 409."""


class Reply(BaseModel):
    """A response body. An unknown value is None. Fields that a newer exporter adds are ignored."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Request(BaseModel):
    """A request body. An unknown field is an error, so that a typo in `dry_run` cannot start a replay."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Failure(Reply):
    error: str


class Identity(Reply):
    """The caller's name and scopes, and the exporter's version."""

    name: str
    scopes: list[Scope]
    version: str
    cluster: str | None = None
    """The `name` in the exporter's config."""
