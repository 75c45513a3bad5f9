import pytest

from geowatch.config.loader import Sources
from geowatch.errors import BadInput

CLEAN = """\
[kafka]
bootstrap = "localhost:9092"

[http]
token_file = "token"

[[streams]]
topic = "spatial.validated"
groups = ["dispatch"]
"""


@pytest.fixture
def load(tmp_path):
    def load(content=CLEAN, environment=None, **flags):
        file = tmp_path / "geowatch.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Sources(file, **flags).load(environment or {})

    return load


def test_relative_paths_start_at_the_file(load, tmp_path):
    assert load().http.token_file == tmp_path / "token"


def test_a_path_can_lie_among_systemds_credentials(load, tmp_path, monkeypatch):
    text = CLEAN.replace('"token"', '"$CREDENTIALS_DIRECTORY/secret_token"')
    monkeypatch.delenv("CREDENTIALS_DIRECTORY", raising=False)
    with pytest.raises(BadInput, match="only under systemd"):
        load(text)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path / "run"))
    assert load(text).http.token_file == tmp_path / "run" / "secret_token"


def test_flags_alone_are_enough():
    config = Sources(bootstrap="b:9092", topics=("t",), groups=("g",), listen=":1").load({})
    assert (config.kafka.bootstrap, config.http.host, config.http.port) == ("b:9092", "", 1)
    assert [(stream.topic, list(stream.groups)) for stream in config.streams] == [("t", ["g"])]


def test_flags_override_variables_which_override_the_file(load):
    environment = {
        "GEOWATCH_KAFKA_BOOTSTRAP": "variable:1",
        "GEOWATCH_MONITOR_INTERVAL": "2",
        "GEOWATCH_HTTP_LISTEN": "[::1]:7",
        "GEOWATCH_HTTP_TOKENS": '[{name = "ops", file = "f"}]',
        "GEOWATCH_URL": "for the clients",
    }
    config = load(environment=environment)
    assert (config.kafka.bootstrap, config.monitor.interval, config.http.host) == ("variable:1", 2, "::1")
    assert config.http.tokens[0].name == "ops"
    assert load(environment=environment, bootstrap="flag:1").kafka.bootstrap == "flag:1"


def test_a_misspelt_variable_is_named(load):
    with pytest.raises(BadInput, match="did you mean GEOWATCH_MONITOR_INTERVAL"):
        load(environment={"GEOWATCH_MONITOR_INTERVALL": "2"})


def test_variables_that_kubernetes_sets_for_a_service_are_ignored(load):
    environment = {"GEOWATCH_REDIS_SERVICE_HOST": "h", "GEOWATCH_KAFKA_PORT_9092_TCP": "tcp://h:9092"}
    assert load(environment=environment | {"GEOWATCH_MONITOR_PORT": "tcp://h:1"}) == load()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
    ],
    ids=["mark", "utf-16", "crlf", "cr"],
)
def test_a_file_saved_by_another_editor_reads_the_same(load, saved):
    assert load(saved) == load()


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (
            CLEAN.replace("bootstrap", "bootstarp"),
            r"unknown key kafka.bootstarp \(did you mean bootstrap\?\)",
        ),
        (CLEAN.replace("groups", "group"), r"streams\[0\].group \(did you mean groups"),
        (CLEAN.replace("[http]", "[htpp]"), "did you mean http"),
        (CLEAN.replace("[[streams]]", "[streams]"), r"write \[\[streams\]\]"),
        (CLEAN.replace('["dispatch"]', '"dispatch"'), r"groups: .*a list"),
        (CLEAN.replace('"token"', "“token”"), "curly quotes"),
        (CLEAN.replace('"token"', r'"C:\geowatch"'), "single quotes"),
        (("# Zürich\n" + CLEAN).encode("cp1252"), "line 1: the text is not UTF-8"),
        (CLEAN + "[monitor]\ninterval = 0", "monitor.interval"),
        (CLEAN + "[monitor]\ninterval = nan", "monitor.interval"),
        (CLEAN + '[redis]\nurl = "redis://localhost"', "name one broker"),
        (CLEAN.replace("token_file", "listen"), "HOST:PORT"),
        ('[kafka]\nbootstrap = "b:1"', "nothing to watch"),
        ("a = " + "[" * 5000, "nest too deeply"),
        ("#" * (2 << 20), "larger than the limit"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(load, content, told):
    with pytest.raises(BadInput, match=told) as caught:
        load(content)
    assert "geowatch.toml" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_an_error_never_quotes_a_value(load):
    with pytest.raises(BadInput, match="unknown key") as caught:
        load(CLEAN.replace("[http]", 'pasword = "hunter2"\n[http]'))
    assert "hunter2" not in str(caught.value)
