"""Writes a first config and its token, from what the latest records of each topic show."""

import os
import secrets
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tomli_w
import typer

from exporter.check.contents import TopicContents, read_contents
from exporter.sampling.reader import USUAL_RESOLUTION
from geowatch.brokers import BrokerSettings
from geowatch.config.daemon import Config
from geowatch.config.monitor import StreamSettings
from geowatch.errors import BadInput
from geowatch.text import printable
from geowatch.validation.detection import Paths, Role, settings_text

_COMMENTS: dict[Role, str] = {
    "position": "The position names the hot places, and lets a plan split a cell.",
    "time": "The time of each event.",
    "entity": "A plan keeps the events of each entity in order. Producers must salt by the same id.",
    "id": "The id of each event.",
}


async def run_init(config: Config, file: Path) -> None:
    """Write the config and the token, and print the next steps. No existing file is replaced."""
    token_file = None if config.http.token_file or config.http.tokens else file.with_suffix(".token")
    if file == token_file:
        raise BadInput("The config needs another name, such as geowatch.toml: its token ends in .token.")
    for path in filter(None, (file, token_file)):
        if os.path.lexists(path):
            raise BadInput(f"{path} exists already: give --init another name, or delete it.")
    contents = await _read_topics(config)
    sections = config.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    sections.pop("streams", None)
    if token_file:
        sections.setdefault("http", {})["token_file"] = token_file.name
    choose = _ask if sys.stdin and sys.stdin.isatty() else _leave_open
    lines = [
        "# Test this file with geowatch-exporter --check. docs/reference/config.md lists every setting.",
        "",
    ]
    lines.append(tomli_w.dumps(sections))
    validator: list[str] = []
    for stream, found in zip(config.streams, contents, strict=True):
        print(printable(f"{stream.topic}: {found.summary()}"))
        paths = {
            role: readings[0] if len(readings) == 1 else choose(f"Which is the {role}?", readings)
            for role, readings in found.layout.candidates.items()
        }
        lines += _stream_lines(stream, found, paths)
        if (
            not validator
            and config.validator is None
            and (found.layout.has("position") or paths.get("position"))
        ):
            validator = [*_validator_lines(stream, found, paths), ""]
    _write_private(file, "\n".join(lines + validator))
    if token_file:
        _write_private(token_file, secrets.token_urlsafe(32) + "\n")
    print(_next_steps(config, file, token_file))


async def _read_topics(config: Config) -> list[TopicContents]:
    names = [stream.topic for stream in config.streams if stream.topic is not None]
    if not names or len(names) < len(config.streams):
        raise BadInput("--init needs the names of the topics: give --topic.")
    async with BrokerSettings.of(config).connect() as broker:
        topics = await broker.topics(names)
        if absent := [name for name in names if name not in topics]:
            raise BadInput(f"The broker shows no topic {printable(absent[0])}: check the name with --check.")
        return [
            await read_contents(config, broker, topics[name], stream)
            for name, stream in zip(names, config.streams, strict=True)
        ]


def _ask(question: str, readings: Sequence[Paths]) -> Paths | None:
    for number, paths in enumerate(readings, 1):
        print(f"  {number}: {settings_text(paths)}")
    while not 0 <= (answer := typer.prompt(f"{question} (0 for none)", type=int)) <= len(readings):
        print(f"Answer with a number from 0 to {len(readings)}.")
    return readings[answer - 1] if answer else None


def _leave_open(question: str, readings: Sequence[Paths]) -> None:
    print(f"{question} Choose in the file: {'; or '.join(map(settings_text, readings))}.")


def _settings(values: Mapping[str, object]) -> list[str]:
    return tomli_w.dumps(values).rstrip("\n").split("\n")


def _stream_lines(
    stream: StreamSettings, found: TopicContents, paths: Mapping[Role, Paths | None]
) -> Iterator[str]:
    yield "[[streams]]"
    yield from _settings(stream.model_dump(mode="json", exclude_unset=True, exclude_none=True))
    yield f"# {printable(found.summary())}"
    for role, chosen in paths.items():
        yield f"# {_COMMENTS[role]}" + ("" if chosen else " Several fields fit: remove the # before one.")
        if chosen:
            yield from _settings(chosen)
        else:
            yield from (
                f"# {line}" for reading in found.layout.candidates[role] for line in _settings(reading)
            )
    yield ""


def _validator_lines(
    stream: StreamSettings, found: TopicContents, paths: Mapping[Role, Paths | None]
) -> Iterator[str]:
    """The validator writes to the broker, so the user must turn it on."""
    chosen = {name: path for reading in paths.values() for name, path in (reading or {}).items()}
    chosen.pop("entity_field", None)
    own = stream.model_dump(mode="json", include=set(stream.own_settings)) | chosen
    rules = found.layout.rules.model_copy(update=chosen)
    held: dict[Role, Sequence[str]] = {
        "id": [rules.id_field],
        "time": [rules.ts_field],
        "position": rules.place_fields,
    }
    required = [path for role in held if found.layout.has(role) or paths.get(role) for path in held[role]]
    topics = {
        "input_topic": stream.topic,
        "output_topic": f"{stream.topic}.validated",
        "dlq_topic": f"{stream.topic}.dlq",
    }
    keyed = {} if found.traffic.source == "key" else {"key_resolution": USUAL_RESOLUTION}
    yield "# To apply plans with no change to the producers: create the two topics below, remove each #,"
    yield "# send the exporter SIGHUP, and let the consumers read the output topic."
    yield "# [validator]"
    yield from (
        f"# {line}" for line in _settings({**topics, "rekey": True, **keyed, **own, "required": required})
    )


def _write_private(path: Path, text: str) -> None:
    """Only the owner may read it, since a Redis URL can hold a password."""
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


def _next_steps(config: Config, file: Path, token_file: Path | None) -> str:
    client = ["geowatch"]
    if "listen" in config.http.model_fields_set:
        client += ["--url", f"{'https' if config.http.cert_file else 'http'}://{config.http.listen}"]
    if token := token_file or config.http.token_file:
        client += ["--token-file", str(token)]
    return printable(
        f"\nWrote {' and '.join(map(str, filter(None, (file, token_file))))}. Start the exporter:\n"
        f"  {shlex.join(['geowatch-exporter', '--config', str(file)])}\n"
        "Then open the dashboard in another terminal, and press `a` for a plan:\n"
        f"  {shlex.join(client)}",
        newlines=True,
    )
