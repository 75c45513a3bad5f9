"""The Incidents view, and what the other views show of the past."""

import pytest

from geowatch.api.incidents import Incidents
from geowatch.errors import NotFound
from tests.tui.driver import fixed_host, open_dashboard
from tests.tui.fake_client import FakeClient

pytestmark = pytest.mark.slow


async def test_the_selected_incident_is_shown_and_its_report_is_saved(tmp_path):
    client = FakeClient()
    async with open_dashboard(client, host=fixed_host(tmp_path)) as ui:
        await ui.press("6")
        await ui.wait_for("By oncall: Stadium crowd", "Skew (CV): predicted 0.09, measured 0.11")
        await ui.press("j")
        await ui.wait_for("Timeline of incident 6", "The group has no members.")
        await ui.press("e")
        await ui.wait_for("Saved the report")
    assert client.calls_to("report") == [(6,)]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "scooters-incident-6-20260301-031500.html": b"<html>the report</html>"
    }


async def test_a_history_with_a_problem_says_so():
    async with open_dashboard(
        FakeClient(incidents=Incidents(incidents=[], notes=["The disk is full."]))
    ) as ui:
        await ui.press("6")
        await ui.wait_for("! The disk is full.", "No incident is recorded.")
        await ui.press("e")
        await ui.wait_for("Select an incident to export.")


async def test_an_older_exporter_has_no_incidents_and_no_earlier_days():
    missing = NotFound("There is no such route.")
    async with open_dashboard(FakeClient(incidents=missing, usual=missing)) as ui:
        await ui.press("6")
        await ui.wait_for("This exporter keeps no incidents.")
        await ui.press("2")
        await ui.wait_for("527 ± 44/s")
        assert "yesterday" not in ui.text
