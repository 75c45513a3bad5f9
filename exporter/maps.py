"""Serves the hot-cell map."""

import asyncio
import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

from exporter.http.route import ApiRequest, Empty, RawResponse, Route
from exporter.runtime.service import Service
from exporter.salting.service import Salting
from exporter.sampling.service import Sampling
from exporter.validator.supervisor.service import Validator
from geowatch.api.cells import Cells
from geowatch.api.model import Request
from geowatch.brokers import Broker
from geowatch.config.daemon import Config
from geowatch.keys.salted import SaltedSet


class MapQuery(Request):
    format: Literal["html", "geojson", "svg"] = "html"


class Maps(Service):
    def __init__(
        self, config: Config, broker: Broker, sampling: Sampling, salting: Salting, validator: Validator
    ) -> None:
        super().__init__(config, broker)
        self._sampling = sampling
        self._salting = salting
        self._validator = validator

    def routes(self) -> Iterable[Route]:
        summary = "The hot cells as a page, as GeoJSON or as SVG"
        yield Route("GET", "/topics/{topic}/map", summary, self._map, None, query=MapQuery, costly=True)

    async def _map(self, call: ApiRequest[MapQuery, Empty]) -> RawResponse:
        topic = call.path["topic"]
        cells = await self._sampling.cells(topic, self.config.map.cells)
        return await asyncio.to_thread(self._draw, cells, self._salting.known(topic), call.query)

    def _draw(self, cells: Cells, salted: SaltedSet | None, query: MapQuery) -> RawResponse:
        # Loaded at the first map, so that a daemon which never draws one stays small.
        from geowatch.maps.features import area_features, cell_collection

        collection = cell_collection(cells, salted)
        if query.format == "geojson":
            return RawResponse(json.dumps(collection).encode(), content_type="application/geo+json")
        from geowatch.maps.layout import lay_out
        from geowatch.maps.page import map_page
        from geowatch.maps.svg import map_svg

        layer = self._validator.areas
        areas = area_features(layer.names, layer.geometries) if layer is not None else []
        layout = lay_out(cells, collection["features"], areas, datetime.now(UTC))
        if query.format == "svg":
            return RawResponse(map_svg(layout).encode(), content_type="image/svg+xml")
        page = map_page(layout, self.config.map)
        return RawResponse(page.encode(errors="replace"), content_type="text/html; charset=utf-8")
