import json
from pathlib import Path

from tests.support.pipeline import CELLS, event
from tests.support.waiting import eventually


async def test_maps_are_written_by_their_extension_and_replace_no_file_without_force(
    embedded, name, start_exporter, tmp_path
):
    embedded.create_topic(name, 2)
    exporter = start_exporter(f'{embedded.config}[monitor]\ninterval = 0.5\n[[streams]]\ntopic = "{name}"\n')
    async with embedded.settings.connect() as broker:

        async def sampled():
            await broker.write(name, [event(0)] * 20)
            return (exporter.get(f"/topics/{name}/cells") or {}).get("cells")

        await eventually(sampled, every=0.3)

    page = Path(json.loads(exporter.cli("map", "--json", cwd=tmp_path).stdout)["path"])
    assert page.parent == tmp_path and CELLS[0] in page.read_text() and "leaflet" in page.read_text()

    file = tmp_path / "cells.geojson"
    file.write_text("mine")
    refused = exporter.cli("map", "-o", file)
    assert (refused.returncode, file.read_text()) == (2, "mine") and "exists" in refused.stderr
    assert exporter.cli("map", "-o", file, "--force").returncode == 0
    assert [feature["properties"]["cell"] for feature in json.loads(file.read_text())["features"]] == [
        CELLS[0]
    ]

    assert exporter.cli("map", "-o", tmp_path / "cells.svg").returncode == 0
    assert (tmp_path / "cells.svg").read_text().startswith("<svg")
