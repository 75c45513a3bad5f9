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
