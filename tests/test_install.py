"""The package works as users install it: in a clean environment, far from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.demo import run_demo
from tests.support.machine import ROOT, needs
from tests.support.waiting import until

pytestmark = pytest.mark.slow

CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def uv(*arguments, cwd):
    return run(sys.executable, "-m", "uv", *arguments, cwd=cwd)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that a commit made now would hold, so that the tree under test is what gets installed."""
    needs("git")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = (
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    )
    for step in (("init",), ("add", "."), ("commit", "--no-verify", "--message", "Snapshot")):
        run(*git, *step, cwd=copy)
    return copy


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo(source, repository, tmp_path):
    if source == "wheel":
        uv("build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, cwd=repository)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{repository.as_uri()}"
    programs = tmp_path / "venv" / "bin"
    uv("venv", "--python", sys.executable, "venv", cwd=tmp_path)
    pinned = ("--constraint", repository / "constraints.txt")
    uv("pip", "install", "--python", programs / "python", *pinned, requirement, cwd=tmp_path)

    assert run(programs / "geowatch-exporter", "--version", cwd=tmp_path).startswith("geowatch ")
    with run_demo(program=[programs / "geowatch"], cwd=tmp_path, env=CLEAN) as demo:
        until(
            lambda: demo.metric("spatial_validator_events_total", outcome="valid"),
            lambda: demo.log,
            every=0.3,
        )
        until(
            lambda: (demo.get(f"/topics/{demo.topic}/cells") or {}).get("cells"), lambda: demo.log, every=0.3
        )
        assert demo.request("GET", f"/api/v1/topics/{demo.topic}/map?format=html")[0] == 200
        assert {process.cmdline()[0].rpartition("/")[0] for process in demo.family()} == {str(programs)}
    assert demo.process.returncode == 0

    # Only running code misses a data file, and the demo runs neither the dashboard nor Redis here.
    (installed,) = tmp_path.glob("venv/lib/*/site-packages")
    sources = [path for package in ("geowatch", "exporter") for path in (repository / package).rglob("*.*")]
    assert [path for path in sources if not (installed / path.relative_to(repository)).exists()] == []
