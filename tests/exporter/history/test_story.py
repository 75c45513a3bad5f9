"""Skew, a plan, a killed exporter and the recovery, on real Kafka. The report then tells all of it."""

import json
import re
import shutil
import signal

from playwright.sync_api import sync_playwright

from geowatch.routing import Follower, Router
from tests.exporter.salting.test_fixing import Dispatch
from tests.support.city import PARTITIONS, City
from tests.support.machine import needs
from tests.support.waiting import until

REASON = "<img src=x onerror=window.hacked=1> *match day*"


def test_the_report_tells_the_whole_incident(kafka, name, start_exporter, tmp_path, request):
    needs("chromium")
    kafka.create_topic(name, PARTITIONS)
    config = f"""name = "eu-west"
        {kafka.config}
        [monitor]
        interval = 0.5
        behind_after = 0.5
        [history]
        path = "history.sqlite"
        [salting]
        topic = "{name}.sets"
        [[streams]]
        topic = "{name}"
        groups = ["{name}.dispatch"]
        entity_field = "vehicle_id"
    """
    exporter = start_exporter(config)
    router, dispatch = Router(7), Dispatch(kafka, name, f"{name}.dispatch")
    request.addfinalizer(dispatch.close)

    def incident_when(condition, pace=2):
        def check():
            dispatch.work(pace)
            found = (exporter.get("/incidents") or {}).get("incidents")
            return found and condition(found[0]) and found[0]

        return until(check, lambda: f"{exporter.get('/incidents')}\n{exporter.log}", every=0.2, timeout=200)

    def has_change(incident):
        return any(event["kind"] == "change" and event["results"] for event in incident["events"])

    with (
        Follower.kafka(router, name, kafka.bootstrap, salted_topic=f"{name}.sets"),
        City(kafka.settings, name, [router]).running(),
    ):
        incident_when(
            lambda found: (
                found["verdict"] == "skewed" and (exporter.get(f"/topics/{name}/plan") or {}).get("changes")
            )
        )
        status, body = exporter.request(
            "POST", f"/api/v1/topics/{name}/plan", exporter.get(f"/topics/{name}/plan") | {"why": REASON}
        )
        assert status == 200, body
        first = incident_when(has_change, pace=1)
        times = exporter.get(f"/topics/{name}/history")["times"]
        exporter.stop(signal.SIGKILL)
        exporter.start().ready()

        def is_told_whole(found):
            text = exporter.request("GET", f"/api/v1/incidents/{found['id']}/report?format=md")[1].decode()
            return (
                found["ended_at"]
                and "after the end" in text
                and re.search(r"CV\) \| 0\.\d+ \| 0\.[012]", text)
            )

        incident = incident_when(is_told_whole, pace=PARTITIONS)
        charts = exporter.get(f"/topics/{name}/history")
        assert charts["times"][0] < times[-1] and len(charts["changes"]) == 1
        usual = until(lambda: json.loads(exporter.cli("usual", "--json").stdout)["cells"])
        assert usual[0]["rate"] > 0 and usual[0]["yesterday"] is None

    assert (incident["id"], incident["verdict"]) == (first["id"], "skewed") and incident["peak_lag"] > 0
    assert f"{name}.dispatch" in exporter.cli("incidents").stdout
    for file in ("report.html", "report.md"):
        assert exporter.cli("report", incident["id"], "-o", tmp_path / file).returncode == 0
    assert "| skew (CV) | 0." in (tmp_path / "report.md").read_text()
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page(
            offline=True
        )
        page.goto((tmp_path / "report.html").as_uri())
        text = page.inner_text("body")
        page.screenshot(path=tmp_path / "report.png", full_page=True)
        assert page.evaluate("window.hacked") is None and page.locator("img").count() == 0
        assert page.locator("figure.map").count() == 2 and page.locator("polyline").count() >= 3
    for expected in ("eu-west", "skewed", "became version 1", "admin", REASON, "Predicted", "healthy"):
        assert expected in text
    assert text.count("The exporter started.") == 2
