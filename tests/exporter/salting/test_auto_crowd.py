"""`auto_salt` follows a moving crowd on real Kafka, under `rekey`, with nothing out of order."""

from functools import partial

import pytest

from tests.support.fleet import Fleet, exporter_config
from tests.support.traffic import city_cells, crowd
from tests.support.waiting import until

PLACES = (0, 9, 40)
RATE = 600


@pytest.mark.timeout(600)
def test_a_crowd_is_followed_through_three_places_in_order(kafka, name, start_exporter):
    options = {"stream": 'auto_salt = true\nrequire = "entity"', "planner": "auto_after = 3\nauto_rest = 5"}
    exporter = start_exporter(exporter_config(kafka, name, rekey=True, window=8, **options))
    until(lambda: exporter.metric("spatial_auto_salt", topic=name, state="on"))
    until(lambda: [worker["state"] for worker in exporter.get("/validator")["workers"]] == ["running"])

    def get(route):
        return exporter.get(f"/topics/{name}/{route}")

    def relieved(cell, old_version):
        adoption = get("adoption")
        if adoption["auto"]["state"] == "stopped":
            # On a machine that stalls, a change does miss its predicted time. It must still land as planned.
            assert "is still behind" in adoption["auto"]["summary"]
            exporter.request("POST", f"/api/v1/topics/{name}/auto", {"enabled": True})
        entries = [row["entry"] for row in adoption["entries"] if row["state"] == "full"]
        divided = [entry["cell"] for entry in entries if len(entry["salts"]) > 1]
        handed_over = adoption["handover"] and not adoption["handover"]["partitions"]
        return (
            adoption["version"] > old_version and cell in divided and handed_over and fleet.waiting < 2 * RATE
        )

    with Fleet(kafka, f"{name}.raw", name, f"{name}.dispatch", crowd(), rate=RATE, headroom=2.5) as fleet:
        for place in PLACES:
            is_relieved = partial(relieved, city_cells()[place], get("salted")["version"])
            fleet.drive(crowd(place, vehicles=100))
            until(is_relieved, lambda: get("changes"), every=0.5, timeout=200)
        fleet.producing = False
        until(lambda: fleet.waiting == 0, lambda: get("adoption"))
    assert fleet.out_of_order == 0
    changes = get("changes")["changes"]
    assert len(changes) >= 3
    assert {(change["who"], change["handover"]) for change in changes} == {("auto_salt", "ordered")}
    assert f"{name}.dispatch needs" in changes[-1]["why"]
