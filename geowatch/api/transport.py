"""Makes HTTP calls to the exporter, and turns every failure into a `GeowatchError`."""

import ssl
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError
from yarl import URL

from geowatch.api.endpoint import Endpoint
from geowatch.api.model import CLUSTER_HEADER, Failure
from geowatch.errors import BadInput, Conflict, Forbidden, GeowatchError, NotFound, Unavailable

Model = TypeVar("Model", bound=BaseModel)

_ERRORS: dict[int, type[GeowatchError]] = {
    400: BadInput,
    401: Forbidden,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    413: BadInput,
}


class Unreachable(Unavailable):
    """The exporter did not answer."""


class Transport:
    def __init__(self, endpoint: Endpoint, timeout: float = 45) -> None:
        self.endpoint = endpoint
        self.cluster = endpoint.cluster
        """Once this is known, no request can reach another cluster at the same URL."""
        self._timeout = aiohttp.ClientTimeout(total=timeout, sock_connect=5)
        self._session: aiohttp.ClientSession | None = None

    async def fetch(
        self, method: str, path: str, query: Mapping[str, Any] | None = None, body: BaseModel | None = None
    ) -> bytes:
        """Send a request.

        `path` is under `/api/v1` and already quoted. None values in `query` are omitted.
        """
        base = URL(self.endpoint.url)
        url = URL(f"{base}/api/v1{path}", encoded=True)
        params = {name: str(value) for name, value in (query or {}).items() if value is not None}
        content = body.model_dump(mode="json", exclude_none=True) if body else None
        headers = {CLUSTER_HEADER: self.cluster} if self.cluster else None
        try:
            async with self._open_session().request(
                method, url, params=params, json=content, headers=headers, allow_redirects=False
            ) as response:
                data = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(self._why_unreachable(method, error)) from None
        if response.status >= 300:
            raise _ERRORS.get(response.status, Unavailable)(self._error_message(response.status, data))
        return data

    async def call(
        self,
        model: type[Model],
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: BaseModel | None = None,
    ) -> Model:
        data = await self.fetch(method, path, query, body)
        try:
            return model.model_validate_json(data)
        except ValidationError:
            raise Unavailable(
                f"{self.endpoint.url} does not answer as a geowatch exporter of this version: check the URL."
            ) from None

    def _open_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            token, ca_file = self.endpoint.token, self.endpoint.ca_file
            try:
                trust = ssl.create_default_context(cafile=ca_file) if ca_file else True
            except OSError as error:
                raise BadInput(f"Cannot use {ca_file} as a CA file: {error.strerror}.") from None
            self._session = aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {token}"} if token else {},
                connector=aiohttp.TCPConnector(ssl=trust),
                timeout=self._timeout,
            )
        return self._session

    def _why_unreachable(self, method: str, error: Exception) -> str:
        url, context = self.endpoint.url, self.endpoint.context
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            setting = f"the ca_file of the context {context}" if context else "GEOWATCH_CA_FILE"
            return f"The certificate of {url} is not trusted: name its CA in {setting}."
        if isinstance(error, aiohttp.ClientConnectorError) and context:
            return f"No exporter answers at {url}: start one, or correct the context {context}."
        if isinstance(error, aiohttp.ClientConnectorError):
            return (
                f"No exporter answers at {url}: start one, name another with --url, or try `geowatch demo`."
            )
        warning = "" if method == "GET" else " The change may have been made: check before you repeat it."
        return f"The exporter at {url} did not finish its answer.{warning}"

    def _error_message(self, status: int, data: bytes) -> str:
        try:
            return Failure.model_validate_json(data).error
        except ValidationError:
            return f"{self.endpoint.url} answered with status {status}: check that it is a geowatch exporter."

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
