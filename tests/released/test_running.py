"""What a running exporter serves: the OpenAPI document and the metrics; and the exit codes that need one."""

import json
import subprocess
import sys

import h3
from prometheus_client.parser import text_string_to_metric_families

from geowatch.api.salting import Promotion, Proposal
from geowatch.brokers import Outgoing
from tests.released import facts, scenario, schemas
from tests.released.facts import words
from tests.released.scenario import CELL, VALID, eventually

# These have a series only in rare states, so their names are searched for in the source.
RARE_METRICS = (
    "spatial_consumer_catch_up_seconds",
    "spatial_consumer_falling_behind",
    "spatial_consumer_lag_lower_bound",
    "spatial_consumer_lost_records",
    "spatial_consumer_retention_seconds",
    "spatial_consumer_rewinds",
)
# The values of these labels are a fixed vocabulary that queries select by.
VOCABULARIES = ("verdict", "rule", "state", "outcome", "cause")


def describe_operation(route, operation, document):
    scopes = [scope for rule in operation["security"] for scope in rule["token"]]
    required = [parameter["name"] for parameter in operation["parameters"] if parameter["required"]]
    required += ["body"] if operation.get("requestBody", {}).get("required") else []
    found = {(f"{route} scope", "is"): words(scopes), (route, "requires"): words(required)}
    for parameter in operation["parameters"]:
        subject = f"{route} {parameter['in']}.{parameter['name']}"
        found |= schemas.describe(subject, parameter["schema"], document, is_input=True)
    responses = operation["responses"]
    parts = {
        "body": operation.get("requestBody", {}),
        "reply": responses["2XX"],
        "error": responses["default"],
    }
    for part, description in parts.items():
        if content := description.get("content"):
            schema = content["application/json"]["schema"]
            found |= schemas.describe(f"{route} {part}", schema, document, is_input=part == "body")
    return found


def describe_metrics(page):
    found = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            if sample.name in RARE_METRICS or sample.name.startswith(("process_", "python_")):
                continue
            # A new label would change what released queries match and sum.
            found[sample.name, "is"] = f"{family.type} {{{words(sample.labels)}}}"
            for label in sorted(sample.labels.keys() & VOCABULARIES):
                fact = (f"{sample.name} {label}", "has")
                found[fact] = words({*found.get(fact, "").split(), sample.labels[label]})
    return dict(sorted(found.items()))


def test_openapi_document(redis, name, start_exporter):
    exporter = start_exporter(f'{redis.config}[[streams]]\ntopic = "{name}"')
    document = exporter.get("/openapi.json")
    found = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            found |= describe_operation(
                f"{method.upper()} {path.removeprefix('/api/v1')}", operation, document
            )
    facts.assert_compatible("openapi", found)
    verdicts = {value for (subject, _), value in found.items() if subject.endswith(".verdict values")}
    assert verdicts == {words(facts.VERDICT_EXIT_CODES)}
    exporter.ready()
    assert [exporter.request("GET", path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    assert exporter.stop() == 0


async def test_metrics_and_the_exit_codes_of_a_replay_and_a_check(redis, name, start_exporter):
    cells = h3.grid_disk(CELL, 4)  # The partitioner is detected only from many keys.
    async with redis.settings.connect() as broker:
        await scenario.create_topics(broker, name)
        exporter = start_exporter(scenario.config(redis, name)).ready()
        await broker.write(f"{name}.raw", [Outgoing(CELL.encode(), b"not JSON")])

        async def send_events():
            await broker.write(f"{name}.raw", [Outgoing(cell.encode(), VALID) for cell in cells] * 4)

        async def sampled_and_rejected():
            await send_events()
            assert exporter.metric("spatial_cell_rate") and exporter.metric("spatial_dead_letters")
            assert exporter.metric("spatial_partitioner_share")

        await eventually(sampled_and_rejected)
        async with exporter.client() as client:
            proposal = Proposal(promote={CELL: Promotion(by="entity", salts=[1, 2])})
            await client.apply(f"{name}.raw", await client.preview(f"{name}.raw", proposal))
        assert exporter.cli("dlq", "replay", "--all").returncode == 0

        async def has_every_metric():
            await send_events()
            found = describe_metrics(exporter.request("GET", "/metrics")[1].decode())
            assert ("spatial_salt_adoption_ratio", "is") in found
            facts.assert_compatible("metrics", found)

        await eventually(has_every_metric)
    if facts.FREEZING:
        (facts.FROZEN / "state.json").write_text(json.dumps(exporter.get("/state"), indent=1) + "\n")
    check = [
        sys.executable,
        "-m",
        "exporter",
        "--config",
        exporter.config_file,
        "--listen",
        "127.0.0.1:0",
        "--check",
    ]
    assert subprocess.run(check).returncode == 0
    exporter.write_config(scenario.config(redis, f"{name}.missing"))
    assert subprocess.run(check).returncode == 1


def test_rare_metrics():
    source = facts.source_text()
    assert [name for name in RARE_METRICS if f'"{name}"' not in source] == []
