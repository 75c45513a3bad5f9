"""`geowatch dlq` against a real exporter."""

import asyncio
import csv
import io
import json
import os
import shlex
import signal
import subprocess
import sys
import uuid
from base64 import b64decode
from datetime import UTC, datetime

import pytest

from geowatch.cli.deadletters import csv_line
from geowatch.cli.main import main
from geowatch.errors import BadInput
from geowatch.text import parse_moment
from tests.support.exporter import exporters
from tests.support.letters import OUTSIDE, DlqTopics, contents, event, swapped
from tests.support.waiting import until

NASTY = b"=cmd|' /C calc'!A0\x1b]0;title\x07[/x]\r\n\xff"


def write(scene, letters):
    async def written():
        async with scene.backend.settings.connect() as broker:
            found = await broker.write(scene.dlq, letters)
            return [f"{record.partition}:{broker.spell_position(record.position)}" for record in found]

    return asyncio.run(written())


@pytest.fixture(scope="module")
def scene(redis, tmp_path_factory):
    """Tests share it, and each writes letters under a rule of its own."""
    directory = tmp_path_factory.mktemp("dlq")
    scene = DlqTopics(redis, f"t{uuid.uuid4().hex[:10]}", directory).create()
    with exporters(directory) as start:
        scene.exporter = start(scene.config("scan_records = 5"))
        scene.env = {"GEOWATCH_URL": scene.exporter.url, "GEOWATCH_TOKEN": scene.exporter.token}
        yield scene


@pytest.fixture
def dlq(scene, monkeypatch, capfd):
    """Runs the command in this process, and gives its exit code, output and errors."""

    def run(*arguments):
        for name, value in scene.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "argv", ["geowatch", "dlq", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capfd.readouterr()

    return run


def spawn(scene, *arguments, **streams):
    command = [sys.executable, "-m", "geowatch", "dlq", *arguments]
    # A test runner in the background ignores Ctrl-C, and its children would inherit that.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    return subprocess.Popen(command, env=os.environ | scene.env, text=True, preexec_fn=restore, **streams)


def test_summary_and_list_find_letters_beyond_the_scan_budget(scene, dlq):
    old = write(scene, [scene.letter(3 * number, "OLD") for number in range(3)])
    write(scene, [scene.letter(3 * number, "NEW") for number in range(30)])
    assert any(line.split()[:2] == ["NEW", "30"] for line in dlq("summary")[1].splitlines())
    lines = dlq("list", "--rule", "OLD", "--since", "1d")[1].splitlines()
    assert [line.split()[0] for line in lines] == ["LETTER", *reversed(old)]

    first = json.loads(dlq("list", "--rule", "OLD", "-n", 2, "--json")[1])
    rest = json.loads(dlq("list", "--rule", "OLD", "--cursor", first["next"], "--json")[1])
    assert [letter["source"]["offset"] for letter in first["records"] + rest["records"]] == [6, 3, 0]


def test_hostile_and_huge_letters_print_as_short_harmless_text(scene, dlq):
    letter = scene.letter(1, "HOSTILE\x1b[2J", NASTY * 40_000, key=NASTY, reason="\x1b[31m[/x]\nsecond line")
    (position,) = write(scene, [letter])
    for command in (["list"], ["summary"], ["show", position], ["show", position, "--json"]):
        code, output, _ = dlq(*command)
        assert (code, "HOSTILE" in output) == (0, True)
        assert all(line.isprintable() for line in output.split("\n"))
        assert len(output) < 40_000
    assert f"geowatch dlq export {position}" in dlq("show", position)[1]
    assert b64decode(json.loads(dlq("export", position)[1])["value_base64"]) == letter.value


def test_a_dry_run_then_a_replay_then_nothing(scene, dlq):
    write(scene, [scene.letter(100), scene.letter(101), scene.letter(102, value=event(102, lon=0))])
    code, output, _ = dlq("replay", "--rule", OUTSIDE, "--dry-run")
    assert (code, output.split(". ")[0]) == (
        0,
        f"Of 3 letters, 2 would now pass and 2 would be sent to {scene.raw}",
    )
    assert [json.loads(dlq("replay", "--rule", OUTSIDE, "--json")[1])["sent"] for _ in range(2)] == [2, 0]
    assert "2 replayed before" in dlq("jobs")[1]


def replayed_values(scene, key):
    async def read():
        async with scene.backend.settings.connect() as broker:
            return [record for _, record in await contents(broker, scene.raw) if record.key == key]

    return [(record.value, dict(record.headers).get("repaired_by")) for record in asyncio.run(read())]


def test_a_letter_can_be_named_as_the_dashboard_writes_it(scene, dlq):
    (position,) = write(scene, [scene.letter(1, "AT_SIGN")])
    assert dlq("show", position.replace(":", "@"))[:2] == (0, dlq("show", position)[1])


def test_a_dry_run_prints_the_flags_that_repair_the_letters(scene, dlq):
    values = [swapped(number).replace(b'"ts"', b'"timestamp"') for number in (600, 603)]
    write(scene, [scene.letter(600, "STR_SCHEMA_001", value, key=b"renamed") for value in values])
    advice = dlq("replay", "--key", "renamed", "--dry-run")[1].splitlines()[-1]
    assert advice == "To rescue 2 letters, add: --repair rename:timestamp=ts --repair swap_axes"
    flags = ["--key", "renamed", *shlex.split(advice.partition("add: ")[2])]
    shown = dlq("replay", *flags, "--dry-run")[1]
    assert "Changed  geometry.coordinates: [50.5,10.5] → [10.5,50.5]" in shown
    assert '"timestamp":' in shown.partition("Before")[2].partition("After")[0]
    assert "Repaired 2 of them." in dlq("replay", *flags)[1]
    assert [(json.loads(value), mark) for value, mark in replayed_values(scene, b"renamed")] == [
        (json.loads(event(number)), b"rename,swap_axes") for number in (600, 603)
    ]


def test_letters_pass_through_the_users_command(scene, dlq, monkeypatch):
    monkeypatch.setattr("geowatch.cli.repaircommand._REQUEST_LETTERS", 2)
    values = [b"LOG " + event(number) for number in (700, 703, 706)] + [
        b"DROP $(exit 1)",
        b"LOG still not JSON",
    ]
    write(scene, [scene.letter(699, "STR_PARSE_001", value, key=b"logged") for value in values])
    chosen = ("replay", "--key", "logged", "--command")

    code, _, error = dlq(*chosen, "grep LOG")
    assert (code, "exited with status 1. Nothing was sent." in error) == (2, True)
    assert "printed more than" in dlq(*chosen, "yes")[2]

    arguments = (*chosen, "sed -n 's/^LOG //p'")
    assert "\nBefore   LOG {" in dlq(*arguments, "--dry-run")[1]
    assert replayed_values(scene, b"logged") == []
    job = json.loads(dlq(*arguments, "--json")[1])
    assert (job["matched"], job["repaired"], job["skipped"]) == (5, 3, {"left_out": 1, "still_failing": 1})
    assert "In total: 0 of 5 letters sent." in dlq(*arguments)[1]
    assert replayed_values(scene, b"logged") == [(event(number), b"replace") for number in (700, 703, 706)]


def test_a_command_that_hangs_is_stopped(scene, dlq, monkeypatch):
    monkeypatch.setattr("geowatch.cli.repaircommand.COMMAND_SECONDS", 0.2)
    (position,) = write(scene, [scene.letter(0, "HANGS")])
    assert "did not end" in dlq("replay", position, "--command", "sleep 600 | cat")[2]


def test_a_dismissed_letter_shows_its_reason(scene, dlq):
    (position,) = write(scene, [scene.letter(800, "NOISE")])
    assert dlq("dismiss", "--rule", "NOISE", "--why", "a load test")[:2] == (0, "Dismissed 1 of 1 letter.\n")
    assert "dismissed" in dlq("list", "--rule", "NOISE")[1]
    assert "Dismissed a load test (" in dlq("show", position)[1]


def test_a_script_may_leave_parameters_blank_and_pass_records_on_as_they_came(scene):
    write(scene, [scene.letter(200, "SCRIPT")])
    records = scene.exporter.get(f"/dlq/{scene.dlq}/records?rule=&limit=&cursor=")["records"]
    body = {"records": records[:1], "dry_run": True}
    status, job = scene.exporter.request("POST", f"/api/v1/dlq/{scene.dlq}/replays", body)
    assert status in (200, 202), job
    assert records[0]["rule"] == "SCRIPT"


def test_an_export_is_private_and_replaces_no_file_without_force(scene, dlq, tmp_path):
    write(
        scene, [scene.letter(0, "EXPORTED", b"@SUM(1)", key=NASTY, reason="+1"), scene.letter(3, "EXPORTED")]
    )
    path = tmp_path / "letters.CSV"
    assert dlq("export", "--rule", "EXPORTED", "-o", path)[0] == 0
    assert path.stat().st_mode & 0o777 == 0o600
    plain, hostile = csv.DictReader(io.StringIO(before := path.read_text("utf-8-sig")))
    assert plain["value"].encode() == event(3)
    assert (hostile["key"][:5], hostile["value"], hostile["reason"]) == ("'=cmd", "'@SUM(1)", "'+1")

    assert dlq("export", "-o", path)[0] == dlq("export", "-o", path, "--force", "-t", "absent")[0] == 2
    assert path.read_text("utf-8-sig") == before


@pytest.mark.parametrize("text", ["=1", " =1", "\t=1", "-1", "a;=1", 'a;"=1', "a\n=1", "a,=1", "\uff1d1"])
@pytest.mark.parametrize("delimiter", ",;")
def test_no_cell_starts_a_formula_with_either_delimiter(text, delimiter):
    (cells,) = csv.reader(io.StringIO(csv_line([0, text]).decode()), delimiter=delimiter)
    assert not any(cell.lstrip(' "').startswith(("=", "-", "\t", "\uff1d")) for cell in cells)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["replay"], "--all"),
        (["replay", "--all", "--rule", "X"], "--all"),
        (["replay", "--text", ""], "empty"),
        (["export", "--rule", ""], "empty"),
        (["replay", "--all", "--rate", "nan"], "rate"),
        (["list", "--since", "yesterday"], "15m"),
        (["replay", "--all", "--repair", "flip"], "swap_axes"),
        (["dismiss", "--why", "noise"], "--all"),
        (["dismiss", "--all", "--why", " "], "--why"),
        (["show", "12"], "PARTITION:OFFSET"),
        (["show", "0:1-0"], "no letter"),
        (["jobs", "--cancel", "abc"], "no job"),
    ],
)
def test_a_mistake_gets_one_line(dlq, arguments, words):
    code, output, error = dlq(*arguments)
    assert (code, output, error.count("\n")) == (2, "", 1)
    assert words in error


def test_ctrl_c_cancels_the_job(scene):
    write(scene, [scene.letter(number, "SLOW") for number in range(200, 500)])
    arguments = ("replay", "--rule", "SLOW", "--include-failing", "--rate", "0.5", "--why", "slow")

    def jobs():
        return [
            job for job in scene.exporter.get(f"/dlq/{scene.dlq}/replays")["jobs"] if job["why"] == "slow"
        ]

    with spawn(scene, *arguments, stdout=subprocess.PIPE) as process:
        try:
            until(jobs)
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate()[0].split(".")[0], process.returncode) == ("Cancelled", 1)
    assert jobs()[0]["state"] == "cancelled"


def test_follow_prints_each_new_letter_once(scene, tmp_path):
    path, positions = tmp_path / "output", []
    with (
        path.open("w") as output,
        spawn(scene, "list", "--follow", "--key", "followed", stdout=output) as process,
    ):
        try:
            for number in (0, 3):
                positions += write(scene, [scene.letter(number, "FOLLOWED", key=b"followed")])
                until(lambda newest=positions[-1]: newest in path.read_text())
        finally:
            process.kill()
    assert [line.split()[0] for line in path.read_text().splitlines()] == positions


def test_times_as_people_type_them():
    now = datetime(2030, 1, 2, 12, tzinfo=UTC)
    for text in ("90m", "1.5h", "2030-01-02T10:30Z", "2030-01-02 10:30", "2030-01-02T12:30+02:00"):
        assert parse_moment(text, now) == datetime(2030, 1, 2, 10, 30, tzinfo=UTC)
    with pytest.raises(BadInput):
        parse_moment("-5m", now)
