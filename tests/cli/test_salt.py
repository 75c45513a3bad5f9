"""How the salting commands read their flags."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from geowatch.cli import options
from geowatch.cli.main import app
from geowatch.cli.options import parse_point
from geowatch.cli.salt import parse_until, salted_topic, topic_to_salt
from geowatch.errors import BadInput

NOW = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize("text", ["90m", "1.5h", "2030-01-01T01:30Z", "2029-12-31 20:30-05:00"])
def test_a_pin_is_a_span_or_a_time(text):
    assert parse_until(text, NOW) == NOW + timedelta(minutes=90)


@pytest.mark.parametrize("text", ["-33.9 -70.5", "-33.9, -70.5", "−33.9,−70.5"])
def test_a_point_may_be_pasted_from_a_map(text):
    assert parse_point(text) == (-33.9, -70.5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("salt add", "Name a cell"),
        ("salt add c --pin 2999-01-01T00:00", "offset"),
        ("salt add c --pin 2000-01-01T00:00Z", "past"),
        ("salt add c --salts 1;2", "commas"),
        ("salt add c --rate 5", "--at"),
        ("salt add --at 1,2", "--rate"),
        ("salt add --at 1,2 --rate 5 --ring 99", "ring"),
        ("salt add --at 1,2 --rate nan", "rate"),
        ("plan --from saved.json --handover ordered", "only to a new plan"),
        ("locate -122.3 47.6", "latitude"),
        ("locate 40,7 -73,9", "degrees"),
        ("locate 1 2 --jsno", "--jsno"),
    ],
)
def test_wrong_flags_are_explained(arguments, words, monkeypatch):
    monkeypatch.delattr(options, "with_client")
    refusal = CliRunner().invoke(app, arguments).exception
    assert isinstance(refusal, BadInput)
    assert words in str(refusal)


class FakeClient(dict):
    """A client whose topics are all skewed, and have these versions of their sets."""

    async def state(self):
        skewed = [SimpleNamespace(verdict="skewed")]
        return SimpleNamespace(topics=[SimpleNamespace(topic=name, groups=skewed) for name in self])

    async def salted(self, topic):
        return SimpleNamespace(version=self[topic])


class FakeValidatorClient(FakeClient):
    """The validator's two topics, with no group to tell them apart."""

    def __init__(self, rekey, **more):
        super().__init__(raw=0, valid=0, **more)
        self._validator = SimpleNamespace(
            input_topic="raw", output_topic="valid", rekey=rekey, shadow=False, key_resolution=None
        )

    async def validator(self):
        return self._validator


@pytest.mark.parametrize(("rekey", "salted"), [(True, "valid"), (False, "raw")])
async def test_of_a_validators_topics_the_one_whose_set_has_an_effect_is_salted(rekey, salted):
    client = FakeValidatorClient(rekey)
    assert await options.choose_topic(client, None) == await topic_to_salt(client, "valid") == "valid"
    assert await topic_to_salt(client, None) == await salted_topic(client, None) == salted
    with pytest.raises(BadInput, match="--topic"):
        await topic_to_salt(FakeValidatorClient(rekey, other=0), None)


async def test_an_undo_goes_to_the_only_changed_topic_and_never_guesses():
    assert await salted_topic(FakeClient(raw=0, valid=3), None) == "valid"
    with pytest.raises(BadInput, match="--topic"):
        await salted_topic(FakeClient(raw=1, valid=3), None)
