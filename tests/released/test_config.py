"""The config keys with their types, defaults and limits, and the GEOWATCH_ variables."""

import re
from pathlib import Path

from pydantic.json_schema import GenerateJsonSchema
from typer.testing import CliRunner

import exporter.main
from geowatch.api.endpoint import Endpoint, find_endpoint
from tests.released import facts, schemas

try:
    from geowatch.config.daemon import Config
except ModuleNotFoundError:
    from exporter.config import Config


class WithFactoryDefaults(GenerateJsonSchema):
    def get_default_value(self, schema):
        return (
            schema["default_factory"]() if "default_factory" in schema else super().get_default_value(schema)
        )


def test_config_keys():
    schema = Config.model_json_schema(schema_generator=WithFactoryDefaults)
    facts.assert_compatible("config", schemas.describe("config", schema, schema, is_input=True))


def test_a_variable_sets_each_key_of_each_section(tmp_path):
    """No key takes this table, so an error that names the key shows that the variable was read."""
    file = tmp_path / "exporter.toml"
    # With two brokers the config is never valid, so the exporter cannot start.
    file.write_text(
        '[kafka]\nbootstrap = "127.0.0.1:9092"\n[redis]\nurl = "redis://127.0.0.1"\n'
        '[validator]\ninput_topic = "a"\noutput_topic = "b"\ndlq_topic = "c"\n'
    )
    matches = (re.fullmatch(r"config\.(\w+\.\w+)", subject) for subject, _ in facts.read("config"))
    keys = {match[1] for match in matches if match}
    assert "monitor.interval" in keys
    for key in sorted(keys):
        variable = f"GEOWATCH_{key.replace('.', '_').upper()}"
        result = CliRunner().invoke(exporter.main.app, ["--config", str(file)], env={variable: "{a = [1]}"})
        assert key in f"{result.exception} {result.output}", variable


def test_client_file_and_variables(tmp_path, monkeypatch):
    variables = {"GEOWATCH_URL": "http://b:2", "GEOWATCH_TOKEN": "second", "GEOWATCH_CA_FILE": "/b.pem"}
    folder = tmp_path / "geowatch"
    folder.mkdir()
    (folder / "token").write_text("first\n")
    (folder / "client.toml").write_text('url = "http://a:1"\ntoken_file = "token"\nca_file = "ca.pem"\n')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for name in variables:
        monkeypatch.delenv(name, raising=False)
    assert find_endpoint() == Endpoint("http://a:1", "first", folder / "ca.pem")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_endpoint() == Endpoint("http://b:2", "second", Path("/b.pem"))


def test_theme_variable():
    """Only the dashboard reads it, and that needs a terminal, so this searches the source."""
    assert '"GEOWATCH_THEME"' in facts.source_text()
