"""The types with which a service declares its routes, and the OpenAPI document made from them."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from geowatch import __version__
from geowatch.api.model import Failure, Request
from geowatch.config.section import Scope
from geowatch.errors import Forbidden

PREFIX = "/api/v1"

Query = TypeVar("Query", bound=BaseModel)
Body = TypeVar("Body", bound=BaseModel)


class Empty(Request):
    """No query, or no body."""


@dataclass(frozen=True)
class Caller:
    name: str
    scopes: frozenset[Scope]

    def require(self, scope: Scope) -> None:
        if scope not in self.scopes:
            raise Forbidden(f"This needs a token with the {scope} scope, which {self.name} does not have.")


@dataclass(frozen=True)
class ApiRequest(Generic[Query, Body]):
    caller: Caller
    path: Mapping[str, str]
    query: Query
    body: Body


@dataclass(frozen=True)
class RawResponse:
    """A response with its own status, content type or headers. With an `etag`, the server handles 304."""

    content: BaseModel | bytes
    status: int = 200
    content_type: str = "application/json"
    etag: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Route:
    """One API route. Its handler raises a `GeowatchError` on failure; the class sets the HTTP status."""

    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str
    """The path under `/api/v1`, such as `/topics/{topic}/cells`."""
    summary: str
    handler: Callable[[ApiRequest[Any, Any]], Awaitable[BaseModel | RawResponse]]
    reply: type[BaseModel] | None
    scope: Scope = "read"
    query: type[BaseModel] = Empty
    body: type[BaseModel] = Empty
    costly: bool = False
    """Whether it scans a topic or computes for a long time. It then counts against `http.max_scans`."""


def openapi_document(routes: Sequence[Route]) -> bytes:
    # A reply also holds computed fields. A model that is both a body and a reply is described as a body.
    modes: dict[type[BaseModel], JsonSchemaMode] = {Failure: "serialization"}
    modes |= {route.reply: "serialization" for route in routes if route.reply}
    modes |= {route.body: "validation" for route in routes}
    references, schemas = models_json_schema(
        list(modes.items()),
        ref_template="#/components/schemas/{model}",
    )
    contents = {model: {"application/json": {"schema": ref}} for (model, _), ref in references.items()}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(PREFIX + route.path, {})[route.method.lower()] = _operation(route, contents)
    bearer = {"token": {"type": "http", "scheme": "bearer"}}
    return json.dumps(
        {
            "openapi": "3.1.0",
            "info": {"title": "geowatch state API", "version": __version__},
            "paths": paths,
            "components": {"schemas": schemas["$defs"], "securitySchemes": bearer},
        }
    ).encode()


def _operation(route: Route, contents: dict[Any, Any]) -> dict[str, Any]:
    query = route.query.model_json_schema()
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", route.path)
    ] + [
        {"name": name, "in": "query", "required": name in query.get("required", ()), "schema": schema}
        for name, schema in query["properties"].items()
    ]
    success = {"description": "Success", **({"content": contents[route.reply]} if route.reply else {})}
    failure = {"description": "What went wrong and what to do", "content": contents[Failure]}
    operation = {
        "summary": route.summary,
        "security": [{"token": [route.scope]}],
        "parameters": parameters,
        "responses": {"2XX": success, "default": failure},
    }
    if route.body is not Empty:
        operation["requestBody"] = {"required": True, "content": contents[route.body]}
    return operation
