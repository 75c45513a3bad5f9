"""Who writes the keys of each topic, with and without `rekey`."""

import pytest

from geowatch.analysis.key_source import KeySource, key_source
from geowatch.config.validator import ValidatorSettings


@pytest.mark.parametrize(
    ("topic", "rekey", "expected"),
    [
        ("other", True, KeySource(("other",))),
        ("raw", False, KeySource(("raw",), copied_to="valid")),
        ("raw", True, KeySource(("raw",), rekeyed_to="valid")),
        ("valid", False, KeySource(("raw",))),
        ("valid", True, KeySource(("valid", "raw"), rekeyed=True)),
    ],
)
def test_the_validator_decides_only_the_keys_of_its_output(topic, rekey, expected):
    validator = ValidatorSettings(input_topic="raw", output_topic="valid", dlq_topic="dlq", rekey=rekey)
    assert key_source(topic, validator) == expected
    assert key_source(topic, None) == KeySource((topic,))
    assert key_source(topic, validator.model_copy(update={"shadow": True})) == KeySource((topic,))


@pytest.mark.parametrize(("rekey", "sets"), [(False, ()), (True, ("valid",))])
def test_under_key_resolution_the_output_inherits_no_keys(rekey, sets):
    topics = {"input_topic": "raw", "output_topic": "valid", "dlq_topic": "dlq"}
    validator = ValidatorSettings(**topics, rekey=rekey, key_resolution=8)
    assert key_source("raw", validator) == KeySource(("raw",), rekeyed_to="valid")
    assert key_source("valid", validator) == KeySource(sets, rekeyed=rekey)
