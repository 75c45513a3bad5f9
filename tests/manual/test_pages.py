"""The manual agrees with the code: its links, source paths and configs."""

import re
import tomllib

import pytest

from geowatch.config.daemon import Config
from geowatch.config.section import check
from tests.support.machine import ROOT
from tests.support.manual import PAGES, blocks, prose, title

each_page = pytest.mark.parametrize("page", PAGES, ids=title)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [title(page) for page in PAGES[1:] if f"({title(page)})" not in readme] == []


EXAMPLES = [
    pytest.param(text, id=f"{title(page)}-{number}")
    for page in PAGES
    for number, text in enumerate(blocks(page, "toml"))
] + [pytest.param((ROOT / "assets" / "geowatch.example.toml").read_text(), id="the example file")]


@pytest.mark.parametrize("text", EXAMPLES)
def test_a_config_example_loads(text, monkeypatch):
    """An example may show one section alone: it gets a broker and a topic if it has none."""
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", "/run/credentials")
    values = tomllib.loads(text)
    if "redis" in values:
        values["redis"].setdefault("url", "redis://localhost")
    else:
        values.setdefault("kafka", {"bootstrap": "localhost"})
    values.setdefault("streams", [{"topic": "spatial.raw"}])
    assert check(Config, values, None).streams


def source_paths(page):
    return re.findall(r"`((?:geowatch|exporter|tests|assets|docs|systemd|\.ci)/[\w./@-]*)`", prose(page))


def modules_to_run(page):
    return re.findall(r"python -m (tests[\w.]+)", page.read_text())


@each_page
def test_the_source_paths_that_it_names_exist(page):
    # The validator signs events with `geowatch/` and its version, which is not a path.
    paths = [path for path in source_paths(page) if not re.fullmatch(r"geowatch/\d[\d.]*", path)]
    paths += [module.replace(".", "/") + ".py" for module in modules_to_run(page)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_source_paths_are_found():
    assert "exporter/assembly.py" in source_paths(ROOT / "docs" / "contributing.md")


@each_page
def test_the_make_targets_that_it_names_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"(?:`|^)make ([a-z-]+)", page.read_text(), re.MULTILINE)
    assert [target for target in named if target not in targets] == []
