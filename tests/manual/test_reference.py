"""The generated reference is up to date, and complete."""

import re

import pytest

from geowatch.config.daemon import Config
from geowatch.config.section import Section, section_in
from tests.manual import reference
from tests.support.machine import ROOT


async def test_the_reference_is_up_to_date():
    stored = {page: page.read_text() for page in reference.FOLDER.glob("*.md")}
    assert stored == await reference.pages(), "run `make reference`"


def keys(model):
    for name, field in model.model_fields.items():
        section = section_in(field.annotation)
        yield from keys(section) if section else [field.alias or name]


def test_every_setting_has_one_row():
    rows = re.findall(r"^\| `(\w+)` \|", (reference.FOLDER / "config.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(keys(Config))


class Undescribed(Section):
    described: int = 1
    """A setting with a description."""
    forgotten: int = 2


def test_a_setting_without_a_description_is_refused():
    with pytest.raises(ValueError, match=r"Undescribed: forgotten$"):
        reference.config_sections(Undescribed)


def test_every_metric_named_in_the_daemons_source_is_listed():
    """This covers the metrics that a running demo does not serve, such as those of lost records."""
    source = "".join(file.read_text() for file in (ROOT / "exporter").rglob("*.py"))
    named = set(re.findall(r'"((?:spatial|geowatch|kafka)_\w*[a-z])"', source)) - {"geowatch_handover"}
    page = (reference.FOLDER / "metrics.md").read_text()
    assert "spatial_consumer_lost_records" in named
    assert sorted(name for name in named if not re.search(rf"`{name}(_total)?`", page)) == []
