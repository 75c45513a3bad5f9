"""The manual agrees with the code: its links, settings and configs."""

import re
import tomllib

import pytest

from geowatch.config.daemon import Config
from geowatch.config.section import check, section_in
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


def keys(model):
    for name, field in model.model_fields.items():
        section = section_in(field.annotation)
        yield from keys(section) if section else [field.alias or name]


def test_every_setting_is_documented():
    manual = "\n".join(page.read_text() for page in PAGES)
    assert [key for key in keys(Config) if not re.search(rf"[`.]{key}`|^{key} =", manual, re.MULTILINE)] == []
