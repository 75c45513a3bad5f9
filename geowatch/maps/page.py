"""Renders the map as one HTML file."""

import html
import json
from datetime import datetime
from importlib.resources import files
from typing import Any

import folium
from branca.element import Element

from geowatch.api.cells import Cells
from geowatch.config.daemon import MapSettings
from geowatch.maps.features import Feature
from geowatch.text import counted, duration


def map_page(
    cells: Cells, collection: dict[str, Any], areas: list[Feature], settings: MapSettings, now: datetime
) -> str:
    """Render the page. folium makes the frame, and layers.js draws the data.

    folium's own layers would pass place names through Jinja and `innerHTML`. Here the user's text is sent as
    JSON, and is added to the page as text nodes.
    """
    chart = folium.Map(tiles=None, control_scale=True)
    chart.default_js = [link for link in chart.default_js if link[0] == "leaflet"]
    chart.default_css = [link for link in chart.default_css if link[0] == "leaflet_css"]
    chart.glyphicons_css = ""
    if settings.leaflet:
        folder = settings.leaflet.rstrip("/")
        chart.default_js = [("leaflet", f"{folder}/leaflet.js")]
        chart.default_css = [("leaflet_css", f"{folder}/leaflet.css")]
    shown = f"{len(cells.cells):,} of {counted(max(cells.total_cells, len(cells.cells)), 'cell')}"
    data = {
        "topic": cells.topic,
        "captions": [f"{shown}, over {duration(cells.window_seconds)}", f"{now:%Y-%m-%d %H:%M:%S %Z}"],
        "cells": collection["features"],
        "areas": areas,
        "tiles": settings.tiles,
        "attribution": html.escape(settings.attribution),
    }
    page = chart.get_root()
    page.header.add_child(_verbatim(f"<title>{html.escape(cells.topic)}: hot cells</title>"))
    page.header.add_child(_verbatim(f"<style>{_asset('page.css')}</style>"))
    page.html.add_child(_verbatim(_asset("no-leaflet.html")))
    chart.render()
    call = f"drawLayers({chart.get_name()}, {json.dumps(data, separators=(',', ':'))});"
    page.script.add_child(_verbatim(_asset("layers.js") + call.replace("<", "\\u003c")))
    return str(page.render())


def _verbatim(text: str) -> Element:
    element = Element("{{ this.text }}")
    element.text = text
    return element


def _asset(name: str) -> str:
    return (files("geowatch.maps") / name).read_text(encoding="utf-8")
