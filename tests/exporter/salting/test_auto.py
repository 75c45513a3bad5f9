"""`auto_salt` on real Kafka with two exporters: the dry run, one change between them, and the switch."""

from collections import Counter

from geowatch.routing import Follower
from tests.support.fleet import Fleet, exporter_config
from tests.support.traffic import city_cells, crowd
from tests.support.waiting import until


def test_two_exporters_rehearse_then_change_each_cell_once_and_share_one_switch(kafka, name, start_exporter):
    options = {"stream": 'auto_salt = "dry_run"', "planner": "auto_after = 3\nauto_rest = 3000"}
    config = exporter_config(kafka, name, rekey=False, window=12, **options)
    first, second = start_exporter(config, wait=False), start_exporter(config).ready()
    first.ready()

    def get(route, exporter=first):
        return exporter.get(f"/topics/{name}/{route}") or {}

    def decided(exporter, action):
        return [row for row in get("changes", exporter).get("decisions", ()) if row["action"] == action]

    def measured():
        result = get("adoption")["result"]
        return result["recovered"] and result["overtaking_final"] and result

    fleet = Fleet(kafka, name, name, f"{name}.dispatch", crowd(0, vehicles=100), rate=600, headroom=3)
    with Follower.kafka(fleet.router, name, kafka.bootstrap, salted_topic=f"{name}.sets"), fleet:
        for exporter in (first, second):
            [rehearsed] = until(lambda e=exporter: decided(e, "apply"), lambda: get("changes"), every=0.5)
            assert rehearsed["dry_run"] and "the busiest partition goes from" in rehearsed["why"]
        assert f"{name}.sets" not in kafka.admin().list_topics(timeout=60).topics

        for exporter in (first, second):
            exporter.write_config(config.replace('"dry_run"', "true"))
            exporter.reload()
        until(lambda: get("adoption").get("state") == "full", lambda: get("changes"), every=0.5)
        assert "switched off" in first.cli("salt", "auto", "off", "--why", "load test").stdout
        until(lambda: second.metric("spatial_auto_salt", topic=name, state="off"))
        result = until(measured, lambda: get("adoption"), every=0.5, timeout=200)
        changes = get("changes", second)["changes"]
    touched = Counter(
        cell for change in changes for cell in change["added"] + change["changed"] + change["removed"]
    )
    assert city_cells()[0] in touched and set(touched.values()) == {1}
    assert result["predicted_overtaking_events"] > 0 and result["recovery_seconds"] > 0
    assert 0 < result["overtaking_events"] <= fleet.out_of_order
    history = second.cli("salt", "history").stdout
    assert "load test" in history and "(would apply)" in history and "of its capacity" in history
    assert "time to recover" in second.cli("salt", "list").stdout
