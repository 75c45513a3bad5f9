"""Configures the real exporter, and runs it as a child process."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from geowatch.api.endpoint import DEFAULT_URL
from geowatch.config.daemon import Config, HttpSettings, LogSettings
from geowatch.config.monitor import MonitorSettings, StreamSettings
from geowatch.config.salting import PlannerSettings, SaltingSettings, SamplerSettings
from geowatch.config.section import check
from geowatch.config.validator import DeadLetterSettings, ValidatorSettings
from geowatch.demo.broker import DemoBroker
from geowatch.demo.dataset import Dataset
from geowatch.demo.launcher import DemoOptions
from geowatch.errors import Unavailable

_STOP_SECONDS = 20
_WILDCARD_TO_LOOPBACK = {"http://0.0.0.0:": "http://127.0.0.1:", "http://[::]:": "http://[::1]:"}


def exporter_config(
    options: DemoOptions, demo_broker: DemoBroker, dataset: Dataset, directory: Path
) -> Config:
    names = demo_broker.names
    http = {"listen": options.listen or _listen_address(), "token_file": directory / "token"}
    stream = partial(StreamSettings, entity_field=dataset.entity_field, resolution=options.resolution)
    return Config(
        kafka=demo_broker.settings.kafka,
        redis=demo_broker.settings.redis,
        http=check(HttpSettings, http, None),
        log=LogSettings(format="json"),
        monitor=MonitorSettings(interval=1),
        streams=(
            stream(
                topic=names.topic("validated"),
                groups=(names.consumers,),
                handover="immediate" if options.immediate else "ordered",
                auto_salt=options.auto,
            ),
            stream(topic=names.topic("raw"), groups=(names.validators,)),
        ),
        validator=ValidatorSettings(
            input_topic=names.topic("raw"),
            output_topic=names.topic("validated"),
            dlq_topic=names.topic("dlq"),
            group=names.validators,
            areas=dataset.areas,
            area_id=dataset.area_id,
            # The producer follows the raw topic's set. This makes a plan for the other topic work too.
            rekey=True,
        ),
        # The demo's crowd moves much more often than a real one, so `auto_salt` must act sooner.
        sampler=SamplerSettings(window=20) if options.auto else SamplerSettings(),
        planner=PlannerSettings(auto_after=10, auto_rest=45, auto_budget=30)
        if options.auto
        else PlannerSettings(),
        salting=SaltingSettings(topic=names.topic("salted")),
        dead_letters=DeadLetterSettings(ledger_topic=names.topic("replayed")),
    )


def _as_toml(config: Config) -> str:
    """Write the keys that were set. TOML spells strings, numbers, booleans and lists as JSON does."""
    lines = []
    for name, section in config.model_dump(mode="json", exclude_unset=True, exclude_none=True).items():
        for table in section if isinstance(section, list) else [section]:
            lines.append(f"[[{name}]]" if isinstance(section, list) else f"[{name}]")
            lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items()]
    return "\n".join(lines)


def _listen_address() -> str:
    host, _, port = DEFAULT_URL.removeprefix("http://").partition(":")
    try:
        socket.create_server((host, int(port))).close()
    except OSError:
        port = "0"
    return f"{host}:{port}"


class ExporterProcess:
    def __init__(self, process: asyncio.subprocess.Process, log: Path) -> None:
        self._process = process
        self._log = log

    async def url(self) -> str:
        """Wait until the exporter listens, and return its URL. Only its log shows the port."""
        while self._process.returncode is None:
            for line in self._lines():
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    url: str = json.loads(line)["url"]
                    for wildcard, loopback in _WILDCARD_TO_LOOPBACK.items():
                        url = url.replace(wildcard, loopback)
                    return url
            await asyncio.sleep(0.05)
        raise self._exit_error()

    async def watch(self) -> None:
        """Raise when the exporter exits."""
        await self._process.wait()
        raise self._exit_error()

    def _lines(self) -> list[str]:
        return self._log.read_text(errors="replace").splitlines()

    def _exit_error(self) -> Unavailable:
        errors = [line for line in self._lines() if line.strip() and not line.startswith("{")]
        why = errors[-1].removeprefix("geowatch-exporter: ") if errors else ""
        return Unavailable(f"The demo's exporter ended with status {self._process.returncode}. {why}".strip())


@contextlib.asynccontextmanager
async def run_exporter(config: Config, directory: Path) -> AsyncIterator[ExporterProcess]:
    """Run the exporter. `directory` must be private: it gets the token and any broker password."""
    (directory / "token").touch(0o600)
    (directory / "token").write_text(secrets.token_urlsafe(32) + "\n")
    (directory / "exporter.toml").write_text(_as_toml(config), encoding="utf-8", errors="replace")
    # Settings meant for a real exporter must not point this one at a real broker.
    excluded = ("GEOWATCH_", "NOTIFY_SOCKET", "WATCHDOG_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(excluded)}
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
        yield ExporterProcess(process, log)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            except TimeoutError:
                process.kill()
                await process.wait()
