"""How a service declares a route. The server does the access checks, parsing, errors and OpenAPI."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from geowatch.api.model import Request, Scope
from geowatch.errors import Forbidden

Query = TypeVar("Query", bound=BaseModel)
Body = TypeVar("Body", bound=BaseModel)


class Nothing(Request):
    """No query, or no body."""


@dataclass(frozen=True)
class Caller:
    name: str
    scopes: frozenset[Scope]

    def require(self, scope: Scope) -> None:
        if scope not in self.scopes:
            raise Forbidden(f"This needs a token with the {scope} scope, which {self.name} does not have.")


@dataclass(frozen=True)
class Call(Generic[Query, Body]):
    caller: Caller
    path: Mapping[str, str]
    query: Query
    body: Body


@dataclass(frozen=True)
class Answer:
    """A reply that is more than a model with status 200. With an `etag`, the server answers 304 itself."""

    content: BaseModel | bytes
    status: int = 200
    content_type: str = "application/json"
    etag: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Route:
    """A handler reports trouble by raising a `GeowatchError`, whose class sets the status."""

    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str
    """Under `/api/v1`, such as `/topics/{topic}/cells`."""
    summary: str
    handler: Callable[[Call[Any, Any]], Awaitable[BaseModel | Answer]]
    reply: type[BaseModel] | None
    scope: Scope = "read"
    query: type[BaseModel] = Nothing
    body: type[BaseModel] = Nothing
    costly: bool = False
    """It scans a topic or computes at length, so it counts against `http.max_scans`."""
