"""Draws a map as SVG, which needs no script and no network."""

from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from geowatch.maps.features import Feature
from geowatch.maps.layout import HEIGHT, WIDTH, MapLayout
from geowatch.text import printable

_SALTED = {"stroke": "#0b57d0", "stroke-width": "3", "fill": "none"}
_AREA = {"stroke": "#7b8794", "stroke-width": "0.8", "fill": "#fff", "fill-rule": "evenodd"}
_LABEL = {
    "font-weight": "600",
    "text-anchor": "middle",
    "stroke": "#fff",
    "stroke-width": "4",
    "paint-order": "stroke",
}
_LEGEND_WIDTH, _LINE_HEIGHT = 250, 21


def map_svg(layout: MapLayout) -> str:
    svg = Element(
        "svg",
        {
            "xmlns": "http://www.w3.org/2000/svg",
            "viewBox": f"0 0 {WIDTH} {HEIGHT}",
            "font-family": "sans-serif",
            "font-size": "14",
        },
    )
    SubElement(svg, "title").text = f"{printable(layout.topic)}: hot cells"
    SubElement(svg, "rect", width=str(WIDTH), height=str(HEIGHT), fill="#f2f4f6")
    for area in layout.areas:
        _draw_shape(svg, layout, area, _AREA, area["properties"]["name"])
    for cell in layout.cells:
        if (rate := cell["properties"]["rate"]) is not None:
            style = {
                "fill": layout.colour(rate),
                "fill-opacity": "0.8",
                "stroke": "#fff",
                "stroke-width": "0.6",
            }
            _draw_shape(svg, layout, cell, style, _describe(cell["properties"]))
    salted = [cell for cell in layout.cells if cell["properties"]["salted"]]
    for cell in salted:
        _draw_shape(svg, layout, cell, _SALTED, _describe(cell["properties"]))
    for label in layout.labels():
        x, y = layout.project(label.lon, label.lat)
        SubElement(svg, "text", _LABEL, x=f"{x:.0f}", y=f"{y + 5:.0f}").text = label.text
    keys = [({"fill": colour}, text) for colour, text in layout.legend()]
    keys += [(_SALTED, "Salted")] * bool(salted) + [(_AREA, "Area")] * bool(layout.areas)
    _draw_legend(svg, layout, keys)
    return tostring(svg, encoding="unicode")


def _describe(cell: dict[str, Any]) -> str:
    rate = "not sampled" if cell["rate"] is None else f"{cell['rate']:,.1f} records/s"
    salted = cell["salted"] and f"salted: {cell['salted']}"
    return ", ".join(filter(None, [cell["place"], cell["cell"], rate, salted]))


def _draw_shape(svg: Element, layout: MapLayout, shape: Feature, style: dict[str, str], title: str) -> None:
    """Shapes outside the view are left out, to keep the file small."""
    rings = [
        [layout.project(*point[:2]) for point in ring]
        for part in shape["geometry"]["coordinates"]
        for ring in part
    ]
    xs, ys = ([point[axis] for ring in rings for point in ring] for axis in (0, 1))
    if xs and min(xs) < WIDTH and max(xs) > 0 and min(ys) < HEIGHT and max(ys) > 0:
        path = "".join(f"M{' '.join(dict.fromkeys(f'{x:.1f},{y:.1f}' for x, y in ring))}Z" for ring in rings)
        SubElement(SubElement(svg, "path", style, d=path), "title").text = printable(title)


def _draw_legend(svg: Element, layout: MapLayout, keys: list[tuple[dict[str, str], str]]) -> None:
    lines = [
        printable(layout.topic, 28),
        *layout.captions,
        *([] if layout.floors else ["No cell has been sampled yet"]),
    ]
    height = _LINE_HEIGHT * (len(lines) + len(keys)) + 14
    legend = SubElement(svg, "g", transform=f"translate({WIDTH - _LEGEND_WIDTH - 10} {HEIGHT - height - 10})")
    SubElement(
        legend, "rect", width=str(_LEGEND_WIDTH), height=str(height), rx="6", fill="#fff", stroke="#c8ced4"
    )
    for row, text in enumerate(lines, 1):
        weight = {"font-weight": "600"} if row == 1 else {}
        SubElement(legend, "text", weight, x="12", y=str(row * _LINE_HEIGHT)).text = text
    for row, (style, text) in enumerate(keys, len(lines) + 1):
        SubElement(legend, "rect", style, x="12", y=str(row * _LINE_HEIGHT - 11), width="18", height="12")
        SubElement(legend, "text", x="38", y=str(row * _LINE_HEIGHT)).text = text
