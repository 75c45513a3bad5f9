"""The bases of every body that the API sends or takes."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from geowatch.config.section import Scope

Reason = Annotated[str, Field(max_length=500)]


class Reply(BaseModel):
    """Unknown is None. Fields that a newer exporter adds are ignored."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Request(BaseModel):
    """A misspelt field is an error, lest `dry_run` be lost to a typo."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Failure(Reply):
    error: str


class Identity(Reply):
    """Who the caller is, and what it may do."""

    name: str
    scopes: list[Scope]
    version: str
