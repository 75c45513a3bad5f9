"""Renders the map as one HTML file."""

import html
import json
from importlib.resources import files

import folium
from branca.element import Element

from geowatch.config.daemon import MapSettings
from geowatch.maps.layout import COLOURS, MapLayout
from geowatch.maps.svg import map_svg


def map_page(layout: MapLayout, settings: MapSettings) -> str:
    """Render the page. It shows an SVG map, which folium's frame and layers.js replace if Leaflet loads.

    folium's own layers would pass place names through Jinja and `innerHTML`. Here the user's text is sent as
    JSON, and is added to the page as text nodes.
    """
    chart = folium.Map(tiles=None, control_scale=True)
    script, style = dict(chart.default_js)["leaflet"], dict(chart.default_css)["leaflet_css"]
    if folder := settings.leaflet.rstrip("/"):
        script, style = f"{folder}/leaflet.js", f"{folder}/leaflet.css"
    chart.default_js, chart.default_css, chart.glyphicons_css = [], [], ""
    data = {
        **vars(layout),
        "colours": COLOURS,
        "legend": layout.legend(),
        "labels": layout.labels(),
        "tiles": settings.tiles,
        "attribution": html.escape(settings.attribution),
    }
    page = chart.get_root()
    page.header.add_child(_verbatim(f"<title>{html.escape(layout.topic)}: hot cells</title>"))
    page.header.add_child(_verbatim(f"<style>{_asset('page.css')}</style>"))
    # Leaflet comes after the SVG, which then shows even while a firewall keeps the request waiting.
    leaflet = (
        f'<link rel="stylesheet" href="{html.escape(style)}"><script src="{html.escape(script)}"></script>'
    )
    page.html.add_child(_verbatim(f'<div id="static-map">{map_svg(layout)}</div>{leaflet}'))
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
