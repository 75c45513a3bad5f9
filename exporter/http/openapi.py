"""The OpenAPI document, made from the route table and its models."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from exporter.http.route import Nothing, Route
from geowatch import __version__
from geowatch.api.model import Failure

PREFIX = "/api/v1"


def document(routes: Sequence[Route]) -> bytes:
    models: list[type[BaseModel]] = [Failure]
    models += [model for route in routes for model in (route.reply, route.body) if model]
    references, schemas = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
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
    success = {"description": "Done", **({"content": contents[route.reply]} if route.reply else {})}
    failure = {"description": "What went wrong and what to do", "content": contents[Failure]}
    operation = {
        "summary": route.summary,
        "security": [{"token": [route.scope]}],
        "parameters": parameters,
        "responses": {"2XX": success, "default": failure},
    }
    if route.body is not Nothing:
        operation["requestBody"] = {"required": True, "content": contents[route.body]}
    return operation
