"""The real exporter, as a process of the demo's."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from geowatch.api.endpoint import DEFAULT_URL
from geowatch.demo.cast import Dataset
from geowatch.demo.script import DemoOptions
from geowatch.demo.venue import DemoBroker
from geowatch.errors import Unavailable

_STOP_SECONDS = 20
_EVERY_ADDRESS = {"http://0.0.0.0:": "http://127.0.0.1:", "http://[::]:": "http://[::1]:"}


def config_text(script: DemoOptions, venue: DemoBroker, cast: Dataset) -> str:
    names = venue.names
    stream = {"entity_field": cast.entity_field, "resolution": script.resolution}
    tables: list[tuple[str, dict[str, Any]]] = [
        *((f"[{name}]", section) for name, section in venue.sections.items()),
        ("[http]", {"listen": script.listen or _usual_address_if_free(), "token_file": "token"}),
        ("[log]", {"format": "json"}),
        ("[monitor]", {"interval": 1}),
        ("[[streams]]", {"topic": names.topic("validated"), "groups": [names.consumers], **stream}),
        ("[[streams]]", {"topic": names.topic("raw"), "groups": [names.validators], **stream}),
        (
            "[validator]",
            {
                "input_topic": names.topic("raw"),
                "output_topic": names.topic("validated"),
                "dlq_topic": names.topic("dlq"),
                "group": names.validators,
                "areas": cast.areas and str(cast.areas),
                "area_id": cast.area_id,
                # The producer follows the raw topic's set; this makes a plan for the other topic work too.
                "rekey": True,
            },
        ),
        ("[salting]", {"topic": names.topic("salted")}),
        ("[dead_letters]", {"ledger_topic": names.topic("replayed")}),
    ]
    return "\n".join(f"{title}\n{_toml_keys(keys)}" for title, keys in tables)


def _toml_keys(keys: dict[str, Any]) -> str:
    """For strings, numbers, booleans and lists, JSON's spelling is TOML's too."""
    return "".join(
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in keys.items()
        if value is not None
    )


def _usual_address_if_free() -> str:
    host, _, port = DEFAULT_URL.removeprefix("http://").partition(":")
    try:
        socket.create_server((host, int(port))).close()
    except OSError:
        port = "0"
    return f"{host}:{port}"


class Exporter:
    def __init__(self, process: asyncio.subprocess.Process, log: Path) -> None:
        self._process = process
        self._log = log

    async def url(self) -> str:
        """Waits until it listens. Only its log tells which port the system chose."""
        while self._process.returncode is None:
            for line in self._lines():
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    url: str = json.loads(line)["url"]
                    for every, loopback in _EVERY_ADDRESS.items():
                        url = url.replace(every, loopback)
                    return url
            await asyncio.sleep(0.05)
        raise self._ended()

    async def watch(self) -> None:
        """Raises once the exporter has ended."""
        await self._process.wait()
        raise self._ended()

    def _lines(self) -> list[str]:
        return self._log.read_text(errors="replace").splitlines()

    def _ended(self) -> Unavailable:
        complaints = [line for line in self._lines() if line.strip() and not line.startswith("{")]
        why = complaints[-1].removeprefix("geowatch-exporter: ") if complaints else ""
        return Unavailable(f"The demo's exporter ended with status {self._process.returncode}. {why}".strip())


@contextlib.asynccontextmanager
async def run_exporter(config: str, directory: Path) -> AsyncIterator[Exporter]:
    """`directory` must be private: it gets the token, and the broker's address with any password."""
    (directory / "token").touch(0o600)
    (directory / "token").write_text(secrets.token_urlsafe(32) + "\n")
    (directory / "exporter.toml").write_text(config, encoding="utf-8", errors="replace")
    # Settings meant for a real exporter must not point this one at a real broker.
    foreign = ("GEOWATCH_", "NOTIFY_SOCKET", "WATCHDOG_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    log = directory / "exporter.log"
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "exporter", "--config", directory / "exporter.toml"),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
        )
    try:
        yield Exporter(process, log)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            except TimeoutError:
                process.kill()
                await process.wait()
