"""With a broker down, or few features or rights, the monitor shows what it can and says what is missing."""

from tests.support.secured import SecuredKafka
from tests.support.stage import fill
from tests.support.waiting import until
from tests.support.watching import QUICK, await_group, await_topic, group_state


def test_an_outage_takes_the_series_away_and_recovery_needs_no_restart(embedded, start_exporter):
    embedded.create_topic("t", 2)
    fill(embedded, "t", 2, ["g"])
    embedded.down()
    exporter = start_exporter(
        f'{embedded.config}timeout = 2\n{QUICK}[[streams]]\ntopic = "t"\ngroups = ["g"]\n'
    )
    assert exporter.metric("geowatch_up") == 0

    def looks_down():
        state = exporter.get("/state")
        probes = [exporter.request("GET", path)[0] for path in ("/healthz", "/readyz")]
        series = exporter.metric("geowatch_up"), exporter.metric("spatial_consumer_lag")
        return state and state["broker"]["error"] and probes == [200, 503] and series == (0, None)

    for _ in range(2):
        until(looks_down)
        embedded.up()
        until(lambda: (exporter.metric("geowatch_up"), exporter.metric("spatial_consumer_lag")) == (1, 12))
        embedded.down()
    until(looks_down)
    status = exporter.cli("status")
    assert (status.returncode, status.stdout.split(":")[0]) == (3, "UNKNOWN")
    assert exporter.stop() == 0


def test_the_embedded_broker_gives_lag_and_names_what_it_lacks(embedded, start_exporter):
    for topic in ("named", "open"):
        embedded.create_topic(topic, 2)
        fill(embedded, topic, 2, ["g"])
    streams = '[[streams]]\ntopic = "named"\ngroups = ["g"]\n[[streams]]\ntopic = "open"\n'
    exporter = start_exporter(f'{embedded.config}{QUICK}{streams}[[streams]]\ntopic_pattern = "none.*"\n')
    group = await_group(exporter, "named", "g", lambda group: group["lag_seconds"])
    assert (group["lag"], group["members"]) == (12, None)
    await_topic(exporter, "named", lambda topic: "members" in " ".join(topic["notes"]))
    await_topic(exporter, "open", lambda topic: "Groups are not discovered" in " ".join(topic["notes"]))
    assert exporter.get("/state")["notes"] == ["No topic is found by none.*."]
    assert exporter.request("GET", "/api/v1/topics/named/history?partition=2")[0] == 404
    assert exporter.request("GET", "/api/v1/topics/unwatched/history")[0] == 404


def test_a_principal_that_may_only_describe(tmp_path, start_exporter):
    with SecuredKafka(tmp_path) as kafka:
        kafka.create_topic("t", 2)
        fill(kafka, "t", 2, ["g", "hidden"])
        kafka.create_topic("readable", 1)
        fill(kafka, "readable", 1, ["g"])
        kafka.grant("User:watcher", "Read", "topic", "readable")
        kafka.grant("User:watcher", "Describe", "topic", "t")
        kafka.grant("User:watcher", "Describe", "group", "g")
        streams = '[[streams]]\ntopic = "t"\ngroups = ["g", "hidden"]\n[[streams]]\ntopic = "typo"\n'
        streams += '[[streams]]\ntopic = "readable"\n'
        exporter = start_exporter(
            kafka.toml(username="watcher") + QUICK + "commit_interval = 0.2\n" + streams
        )
        group = await_group(exporter, "t", "g", lambda group: group["verdict"] == "stalled" and group["lag"])
        assert group["lag"] == 12
        assert group["partitions"][0]["lag_seconds_at_least"]
        missing = (
            "lower bounds",
            "lacks Read on topic t",
            "settings cannot be read",
            "group hidden cannot be read",
        )
        await_topic(exporter, "t", lambda topic: all(words in " ".join(topic["notes"]) for words in missing))
        await_group(
            exporter,
            "readable",
            "g",
            lambda group: group["lag_seconds"] and not group["partitions"][0]["lag_seconds_at_least"],
        )
        assert group_state(exporter, "t", "hidden")["lag"] is None
        assert exporter.samples("spatial_consumer_lag", group="hidden") == []
        assert "Topic typo does not exist" in exporter.get("/state")["notes"][0]
