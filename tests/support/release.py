"""Runs the exporter of the last release, from this repository's history."""

import subprocess

import pytest

from tests.support.exporter import Exporter
from tests.support.machine import NO_HISTORY, ROOT

RELEASE = "0507ada"


def released_exporter(directory, config):
    command = ["git", "archive", RELEASE, "geowatch", "exporter"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"{NO_HISTORY}: {archive.stderr.decode().strip()}")
    (source := directory / "source").mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    return Exporter(directory, config, env={"PYTHONPATH": str(source)}, program=("-P", "-m", "exporter"))
