"""Serves the services' routes, with access checks, limits, parsing and error responses."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from exporter.http.access import Access, Unauthenticated, authorise
from exporter.http.route import PREFIX, ApiRequest, Caller, Empty, RawResponse, Route, openapi_document
from geowatch import __version__
from geowatch.api.model import CLUSTER_HEADER, Failure, Identity
from geowatch.config.daemon import HttpSettings
from geowatch.config.section import explain
from geowatch.errors import BadInput, Conflict, Forbidden, GeowatchError, NotFound, Unavailable
from geowatch.text import printable

log = logging.getLogger(__name__)

BODY_SECONDS = 20


class BodyTooLarge(BadInput):
    """The request body is larger than `http.max_body_bytes`."""


class Busy(Unavailable):
    """Too many costly requests are running."""


_STATUSES = (
    (Unauthenticated, 401),
    (Forbidden, 403),
    (NotFound, 404),
    (Conflict, 409),
    (BodyTooLarge, 413),
    (Busy, 429),
    (Unavailable, 503),
)
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_CALLER = web.RequestKey("caller", Caller)


class Api:
    def __init__(self, settings: HttpSettings, routes: Iterable[Route], cluster: str | None = None) -> None:
        self.settings = settings
        self.cluster = cluster
        self.access = Access(settings)
        self._scans = 0
        self._routes = [
            Route("GET", "/whoami", "The caller's name and scopes", self._whoami, Identity),
            Route("GET", "/openapi.json", "This API as an OpenAPI document", self._openapi, None),
            *routes,
        ]

    def install(self, app: web.Application) -> None:
        app.middlewares.append(self._middleware)
        for route in self._routes:
            app.router.add_route(route.method, PREFIX + route.path, partial(self._serve, route))

    async def _whoami(self, call: ApiRequest[Empty, Empty]) -> Identity:
        return Identity(
            name=call.caller.name,
            scopes=sorted(call.caller.scopes),
            version=__version__,
            cluster=self.cluster,
        )

    async def _openapi(self, _: ApiRequest[Empty, Empty]) -> RawResponse:
        return RawResponse(await asyncio.to_thread(openapi_document, self._routes))

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path.startswith("/api"):
                headers = request.headers
                caller = self.access.identify(
                    headers.get("Authorization"), request.remote, headers.get("Host")
                )
                request[_CALLER] = caller
            response = await handler(request)
        except GeowatchError as error:
            status = next((code for kind, code in _STATUSES if isinstance(error, kind)), 400)
            response = _error_response(status, str(error))
        except web.HTTPException as error:
            response = _error_response(
                error.status, f"{error.reason}: {PREFIX}/openapi.json lists the routes."
            )
        except Exception:
            log.exception("request failed", extra={"method": request.method, "path": request.path[:200]})
            response = _error_response(500, "The exporter had an internal error: its log has the details.")
        response.headers.update({"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"})
        return response

    async def _serve(self, route: Route, request: web.Request) -> web.Response:
        caller = request[_CALLER]
        if (meant := request.headers.get(CLUSTER_HEADER, self.cluster)) != self.cluster:
            raise Conflict(
                f"This request is for cluster {printable(meant or '', 40)}, but this exporter watches "
                f"{self.cluster or 'a cluster with no name'}. Nothing was done: check the URL."
            )
        authorise(caller, route)
        call = await self._parse(route, request, caller)
        if route.costly and self._scans >= self.settings.max_scans:
            raise Busy(f"{self._scans} scans are running, which is the limit: try again in a moment.")
        self._scans += route.costly
        try:
            result = await route.handler(call)
        finally:
            self._scans -= route.costly
        if route.scope == "write":
            log.info("change", extra={"who": caller.name, "method": route.method, "path": request.path})
        return _response(result if isinstance(result, RawResponse) else RawResponse(result), request)

    async def _parse(
        self, route: Route, request: web.Request, caller: Caller
    ) -> ApiRequest[BaseModel, BaseModel]:
        data = await self._body(request)
        try:
            query = route.query.model_validate({name: text for name, text in request.query.items() if text})
        except ValidationError as error:
            raise BadInput(f"Bad query: {explain(route.query, error)}") from None
        try:
            # Only a route that takes no body may go without one: a body lost on the way must
            # not turn into "replay everything".
            body = route.body.model_validate_json(data or (b"{}" if route.body is Empty else b""))
        except ValidationError as error:
            raise BadInput(f"Bad body: {explain(route.body, error)}") from None
        return ApiRequest(caller, dict(request.match_info), query, body)

    async def _body(self, request: web.Request) -> bytes:
        limit = self.settings.max_body_bytes
        data = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.content.iter_any():
                    data += chunk
                    if max(len(data), request.content_length or 0) > limit:
                        raise BodyTooLarge(f"The body is larger than {limit:,} bytes (http.max_body_bytes).")
        except (OSError, HttpProcessingError, web.RequestPayloadError):
            raise BadInput("The body is incomplete: send it again.") from None
        return bytes(data)


def _response(raw: RawResponse, request: web.Request) -> web.Response:
    etag = raw.etag.strip('"') if raw.etag else None
    if etag and any(tag.value == etag for tag in request.if_none_match or ()):
        response = web.Response(status=304)
    else:
        content = raw.content
        body = content if isinstance(content, bytes) else content.model_dump_json().encode()
        headers = {"Content-Type": raw.content_type, **raw.headers}
        response = web.Response(body=body, status=raw.status, headers=headers)
    response.etag = etag
    return response


def _error_response(status: int, message: str) -> web.Response:
    text = Failure(error=message.encode("utf-8", "backslashreplace").decode()).model_dump_json()
    return web.json_response(text=text, status=status, headers=_ERROR_HEADERS.get(status))
