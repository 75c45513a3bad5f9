"""What `geowatch cells` prints. The manual's commands run it against the demo."""

import asyncio

from typer.testing import CliRunner

from geowatch.cli import options
from geowatch.cli.main import app
from tests.tui import incident
from tests.tui.fake_client import FakeClient


def test_a_partitions_cells_by_bytes_with_the_fields_that_were_read(monkeypatch):
    monkeypatch.setattr(options, "with_client", lambda _url, _token, work: asyncio.run(work(FakeClient())))
    result = CliRunner().invoke(
        app, ["cells", "-t", incident.TOPIC, "-p", "4", "--bytes"], catch_exceptions=False
    )
    _, fields, _, heading, first, second, *_ = (" ".join(line.split()) for line in result.stdout.splitlines())
    assert fields == "Fields: position geometry (detected); time ts (detected); entity vehicle_id"
    assert heading == "CELL PLACE RATE/S ± OF P4 ×FAIR BYTES/S OF BYTES TREND SALTED PARTITIONS"
    assert first == "872a100d4ffffff SoHo 67 5.6 9.0% 0.45 209k 70.3% steady 0% 4"
    assert second.startswith("872a100d6ffffff Midtown 527")
