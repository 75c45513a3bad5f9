"""The page in a real browser, opened from disk, with Leaflet served from its npm package."""

import functools
import http.server
import os
import shutil
import subprocess
import threading
from datetime import UTC, datetime

import h3
import pytest
import shapely
from playwright.async_api import async_playwright, expect

from geowatch.api.cells import Cell, Cells, PartitionShare
from geowatch.config.daemon import MapSettings
from geowatch.keys.salted import Entry, SaltedSet
from geowatch.maps.features import area_features, cell_collection
from geowatch.maps.layout import lay_out
from geowatch.maps.page import map_page
from tests.support.machine import CACHE, free_port, locked, needs

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=window.hacked=1>`${window.hacked=1}` {{7*7}} {% raw <!--"
MIDTOWN, DATE_LINE = "872a100d6ffffff", "877eb5722ffffff"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def leaflet():
    needs("npm", "chromium")
    folder = CACHE / "leaflet"
    dist = folder / "node_modules" / "leaflet" / "dist"
    with locked(CACHE / "leaflet.lock"):
        if not dist.exists():
            flags = ["--prefix", folder, "--no-package-lock", "--no-audit", "--no-fund"]
            subprocess.run(["npm", "install", *flags, "leaflet@1.9.4"], check=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.fspath(dist))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
async def show(leaflet, tmp_path):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = await browser.new_page(viewport={"width": 1200, "height": 800})
        page.set_default_timeout(60_000)
        page.errors, page.requests = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: page.requests.append(request.url))

        async def show(cells, salted=None, areas=(), **settings):
            settings = MapSettings(**{"leaflet": leaflet, "tiles": "", **settings})
            features = cell_collection(cells, salted)["features"]
            html = map_page(lay_out(cells, features, list(areas), datetime.now(UTC)), settings)
            (tmp_path / "map.html").write_text(html)
            await page.goto((tmp_path / "map.html").as_uri())
            return page

        yield show
        await browser.close()


def around(centre, topic="rides", place="Midtown"):
    """Nineteen cells, the centre hottest, on three partitions."""
    names = sorted(h3.grid_disk(centre, 2), key=lambda cell: (h3.grid_distance(centre, cell), cell))
    cells = [
        Cell(
            cell=name,
            rate=640 / (rank + 1),
            margin=12,
            share=0.28 / (rank + 1),
            lat=h3.cell_to_latlng(name)[0],
            lon=h3.cell_to_latlng(name)[1],
            place=place,
            partitions=[PartitionShare(partition=rank % 3, share=1)],
        )
        for rank, name in enumerate(names)
    ]
    return Cells(topic=topic, scheme="h3", cells=cells, window_seconds=60)


async def test_cells_layers_salts_areas_legend_and_tooltips_need_no_internet(show, leaflet):
    cold = h3.latlng_to_cell(40.64, -73.78, 7)
    entries = [Entry(topic="rides", cell=cell, by="entity", salts=(1, 2)) for cell in (MIDTOWN, cold)]
    areas = area_features(["Manhattan"], [shapely.box(-74.05, 40.68, -73.9, 40.85)])
    page = await show(around(MIDTOWN), SaltedSet(topic="rides", version=1, entries=entries), areas)

    for kind, count in {"cells": 19, "salted": 2, "areas": 1}.items():
        await expect(page.locator(f"path.{kind}")).to_have_count(count)
    fills = [await shape.get_attribute("fill") for shape in await page.locator("path.cells").all()]
    assert (fills[0], len(set(fills))) == ("#800026", 5)
    await expect(page.locator(".legend")).to_contain_text("500 records/s or more200 to 500 records/s")
    await expect(page.locator(".place")).to_have_text(["Midtown"])
    await expect(page.locator("#static-map")).to_have_count(0)
    await page.locator("path.cells").first.hover()
    for text in ("Midtown", MIDTOWN, "640 ± 12 records/s", "28% of the topic", "Partition 0", "Salted"):
        await expect(page.locator(".leaflet-tooltip").last).to_contain_text(text)
    await page.get_by_label("Partition 1").check()
    await expect(page.locator("path.cells")).to_have_count(6)
    assert not page.errors
    assert all(url.startswith(("file:", "data:", leaflet)) for url in page.requests)


async def test_markup_in_names_stays_text(show, leaflet):
    areas = area_features([HOSTILE], [shapely.box(-75, 40, -73, 42)])
    cells = around(MIDTOWN, topic=HOSTILE, place=HOSTILE)
    page = await show(cells, None, areas, tiles=f"{leaflet}/{{z}}/{{x}}/{{y}}.png", attribution=HOSTILE)

    await page.locator("path.cells").first.hover()
    for part in (".leaflet-tooltip b", ".legend b", ".leaflet-control-attribution"):
        await expect(page.locator(part).last).to_contain_text(HOSTILE)
    await page.mouse.move(20, 400)
    await expect(page.locator(".leaflet-tooltip")).to_have_text([HOSTILE])
    assert await page.title() == f"{HOSTILE}: hot cells"
    assert await page.evaluate("window.hacked") is None
    assert not page.errors


async def test_cells_on_the_antimeridian_lie_side_by_side(show):
    page = await show(around(DATE_LINE))
    await expect(page.locator("path.cells")).to_have_count(19)
    for shape in await page.locator("path.cells").all():
        box = await shape.bounding_box()
        assert 40 < box["width"] < 200
        assert 0 < box["x"] < 1200 - box["width"]


async def test_an_empty_map_says_so(show):
    page = await show(Cells(topic="rides", cells=[]))
    await expect(page.locator(".legend")).to_contain_text("No cell has been sampled yet")
    assert not page.errors


async def test_without_leaflet_the_page_shows_the_map_as_svg(show):
    salted = SaltedSet(
        topic="rides", version=1, entries=[Entry(topic="rides", cell=MIDTOWN, by="entity", salts=(1,))]
    )
    areas = area_features([HOSTILE], [shapely.box(-74.05, 40.68, -73.9, 40.85)])
    page = await show(
        around(MIDTOWN, HOSTILE, HOSTILE), salted, areas, leaflet=f"http://127.0.0.1:{free_port()}"
    )
    await expect(page.locator("#static-map path")).to_have_count(19 + 1 + 1)
    hottest = page.locator('#static-map path[fill="#800026"]')
    await expect(hottest).to_be_in_viewport()
    await expect(hottest.locator("title")).to_contain_text(HOSTILE)
    await expect(page.locator("#static-map")).to_contain_text("500 records/s or more")
    assert await page.evaluate("window.hacked") is None
