"""The manual's commands are run, and its reference covers what a running demo serves."""

import gzip
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.manual import reference
from tests.support.demo import run_demo
from tests.support.machine import ROOT, needs
from tests.support.manual import PAGES, PROGRAMS, blocks, commands, title
from tests.support.pipeline import PLACES, event, write_areas
from tests.support.waiting import until

ALL = [(page, line) for page in PAGES for line in commands(page)]


def is_only_parsed(line):
    """These never end, or need what only systemd or the reader has. Other tests run their like."""
    words = shlex.split(line)
    dashboard = words[0] == "geowatch" and (len(words) == 1 or words[1].startswith("-"))
    daemon = words[0] == "geowatch-exporter" and not {"--check", "--init"} & set(words)
    return dashboard or daemon or bool({"demo", "--follow", "--token-file", "--url", "--cancel"} & set(words))


@pytest.mark.parametrize("line", sorted({line for _, line in ALL if is_only_parsed(line)}))
def test_a_command_that_cannot_be_run_here_takes_its_arguments(line):
    program, *words = shlex.split(line)
    command = PROGRAMS[program]
    while words and hasattr(command, "get_command") and not words[0].startswith("-"):
        command = command.get_command(None, words.pop(0))
    assert command.make_context(program, words).args == []


@pytest.fixture(scope="module")
def demo():
    with run_demo() as running:
        running.wait_for_verdict("skewed")
        yield running


@pytest.fixture
async def workdir(tmp_path, kafka, name):
    """The files that the examples name. Their broker is the real one, with topics of this test's own."""
    rows = [f"2025-01-01T00:00:00Z,{lon},{lat},bus-{n % 7}" for n, (lon, lat) in enumerate(PLACES)]
    table = "\n".join(["ts,lon,lat,vehicle_id", *rows]).encode()
    for file in ("trips.csv", "rides.csv"):
        (tmp_path / file).write_bytes(table)
    (tmp_path / "trips.csv.gz").write_bytes(gzip.compress(table))
    (tmp_path / "events.jsonl").write_bytes(b"\n".join(event(number).value for number in range(40)))
    zones = write_areas(tmp_path / "zones.geojson")
    zones.write_text(zones.read_text().replace('"id"', '"OBJECTID"'))
    topics = {"input_topic": f"{name}.raw", "output_topic": f"{name}.out", "dlq_topic": f"{name}.dlq"}
    for topic in topics.values():
        kafka.create_topic(topic, 1)
    async with kafka.settings.connect() as broker:
        await broker.write(topics["input_topic"], [event(number) for number in range(200)])
    keys = "".join(f'{key} = "{topic}"\n' for key, topic in topics.items())
    (tmp_path / "exporter.toml").write_text(f"{kafka.config}[validator]\n{keys}")
    return tmp_path


def wait_for_a_plan(demo):
    """Until the planner has a sample to go by, a reader would be told to try again in a few seconds."""

    def planned():
        plan = demo.get(f"/topics/{demo.topic}/plan") or {}
        return plan.get("changes") and demo.group_state()["verdict"] == "skewed"

    until(planned, lambda: f"{demo.get(f'/topics/{demo.topic}/plan')}\n{demo.log}", timeout=200, every=0.3)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", sorted({page for page, line in ALL if not is_only_parsed(line)}), ids=title)
def test_a_pages_commands_run(page, demo, workdir, kafka, name):
    needs("curl")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GEOWATCH_URL": demo.url,
        "GEOWATCH_TOKEN": demo.token,
        "no_proxy": "127.0.0.1",
    }
    letter = until(lambda: (demo.get(f"/dlq/{demo.dlq_topic}/records") or {}).get("records"))[0]
    for line in commands(page):
        if is_only_parsed(line):
            continue
        assert "://" not in line, "an example must reach the exporter through $GEOWATCH_URL"
        if "localhost:9092" in line:
            line = line.replace("localhost:9092", kafka.bootstrap).replace("spatial.raw", f"{name}.raw")
        line = re.sub(r"(?<= )\d+:\d+\b", f"{letter['partition']}:{letter['offset']}", line)
        if "--apply" in line and not demo.get(f"/topics/{demo.topic}/salted")["entries"]:
            wait_for_a_plan(demo)
        # Which topic a bare command means depends on the verdicts of the moment, which these commands change.
        if re.match(r"geowatch (cells|plan|salt|map|locate)\b", line) and "--topic" not in line:
            line += f" --topic {demo.topic}"
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            cwd=workdir,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        # The exit code of `status` is the verdict.
        allowed = (0, 1, 2) if line.startswith("geowatch status") else (0,)
        assert done.returncode in allowed and done.stdout, f"{line}\n{done.stdout}\n{done.stderr}"


def test_the_validation_example_runs(capsys):
    (example,) = blocks(ROOT / "docs" / "validation.md", "python")
    exec(example, {})
    valid, invalid = capsys.readouterr().out.splitlines()
    assert "validated_by" in valid and "STR_GEOM_002" in invalid


def test_the_reference_lists_every_route_with_its_scope(demo):
    page = (reference.FOLDER / "routes.md").read_text()
    documented = re.findall(r"^## `([A-Z]+) (\S+)`\n\n.* Scope: `(\w+)`", page, re.MULTILINE)
    served = {
        (method.upper(), path.removeprefix("/api/v1"), operation["security"][0]["token"][0])
        for path, methods in json.loads(demo.request("GET", "/api/v1/openapi.json")[1])["paths"].items()
        for method, operation in methods.items()
    }
    assert set(documented) == served


def test_the_reference_lists_every_metric_with_its_type_and_labels(demo):
    def families():
        page = demo.request("GET", "/metrics")[1].decode()
        return "spatial_cell_rate{" in page and list(text_string_to_metric_families(page))

    documented = (reference.FOLDER / "metrics.md").read_text()
    rows = [reference.metric_row(family) for family in until(families) if family.samples]
    assert len(rows) > 40
    assert [row for row in rows if reference.table_row(row) not in documented] == []
