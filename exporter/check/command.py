"""Checks the config, its files and the broker, and prints the findings.

The check only reads: it creates no topic, writes no record and joins no group.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence

from exporter.assembly import Assembly
from exporter.check import contents, streams
from exporter.http.access import Access
from exporter.http.server import tls_context
from exporter.monitor.watchlist import Watchlist
from exporter.validator.supervisor.areas import read_areas_version
from geowatch.brokers import Broker, BrokerError, BrokerSettings, Finding
from geowatch.config.daemon import Config, HttpSettings
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import GeowatchError
from geowatch.text import counted, printable
from geowatch.validation.areas.index import Areas
from geowatch.validation.codecs.decoder import codec_from_file
from geowatch.validation.codecs.registry import Registry

_LEVELS = ("ok", "warning", "failure")
_INDENT = " " * 9


async def run_check(config: Config) -> int:
    """Print the findings. Return 1 if any is a failure, else 0."""
    logging.disable(logging.WARNING)  # The findings repeat everything that would be logged.
    try:
        findings = await examine(config)
    finally:
        logging.disable(logging.NOTSET)
    print(report(findings))
    return exit_code(findings)


async def examine(config: Config) -> list[Finding]:
    findings = [config_finding(config), api_finding(config.http)]
    areas, area_findings = await asyncio.to_thread(areas_findings, config.validator)
    findings += area_findings
    findings += await asyncio.to_thread(lambda: list(payload_findings(config)))
    async with BrokerSettings.of(config).connect() as broker:
        try:
            await _examine_broker(config, broker, areas, findings)
        except BrokerError as error:
            causes = [finding for finding in await broker.diagnose([]) if finding.level != "ok"]
            findings += causes
            if not exit_code(causes):
                findings.append(Finding("failure", "connection", str(error), "Run the check again."))
    return findings


async def _examine_broker(
    config: Config, broker: Broker, areas: Areas | None, findings: list[Finding]
) -> None:
    """Append the broker's findings one step at a time, so that an outage does not lose the earlier ones."""
    watchlist = Watchlist(config)
    needs = [need for service in Assembly(config, broker).services for need in service.needs()]
    visible = await broker.topics({need.name for need in needs if need.kind == "topic"})
    if watchlist.patterns:
        visible |= await broker.topics()
    watched = {name: topic for name, topic in sorted(visible.items()) if watchlist.streams(name)}
    findings += await broker.diagnose(streams.required_access(config, needs, visible))
    findings += await streams.check_internal_topics(config, broker, visible)
    findings += streams.check_patterns(config, watched)
    findings += await streams.check_groups(broker, watchlist, watched)
    findings += await contents.check_records(config, broker, watchlist, watched, areas)


def config_finding(config: Config) -> Finding:
    validator = "no validator"
    if config.validator:
        validator = f"a validator with {counted(config.validator.workers, 'worker')}"
    return Finding("ok", "config", f"{counted(len(config.streams), 'stream')} and {validator}.")


def api_finding(http: HttpSettings) -> Finding:
    try:
        Access(http)
        tls_context(http)
    except GeowatchError as error:
        return Finding("failure", "API", str(error), "Fix that file, or the key under [http] that names it.")
    tokens = len(http.tokens) + (http.token_file is not None)
    access = counted(tokens, "token") if tokens else "no token, so it is read-only and for this host only"
    return Finding("ok", "API", f"{'HTTPS' if http.cert_file else 'HTTP'} on {http.listen}; {access}.")


def areas_findings(validator: ValidatorSettings | None) -> tuple[Areas | None, list[Finding]]:
    """Load and check the areas. This is slow: call it in a thread."""
    try:
        version = read_areas_version(validator)
    except GeowatchError as error:
        fix = "Fix the file, or areas and area_id under [validator]."
        return None, [Finding("failure", "areas", str(error), fix)]
    if version.areas is None:
        return None, []
    fix = "The layer can be used as it is; fix it at its source."
    return version.areas, [
        Finding("ok", "areas", f"{counted(len(version.areas), 'area')} in {version.source}."),
        *(Finding("warning", "areas", warning, fix) for warning in version.areas.warnings),
    ]


def payload_findings(config: Config) -> Iterator[Finding]:
    """Load each schema file, and try the registry's address and login. Call it in a thread."""
    for settings in (config.validator, *config.streams):
        if settings is not None and settings.schema_file is not None:
            try:
                codec_from_file(settings.schema_file, settings.message)
                yield Finding("ok", "schema file", f"{settings.schema_file} can be read.")
            except GeowatchError as error:
                yield Finding(
                    "failure", "schema file", str(error), "Fix the file, or schema_file and message."
                )
    if config.registry is not None:
        try:
            Registry.of(config.registry).probe()
            yield Finding("ok", "registry", "It answers, and accepts the login.")
        except GeowatchError as error:
            yield Finding("failure", "registry", str(error), "Fix the [registry] section, or the registry.")


def exit_code(findings: Sequence[Finding]) -> int:
    return int(any(finding.level == "failure" for finding in findings))


def report(findings: Sequence[Finding]) -> str:
    """Format the findings. Failures come last, near the prompt. Each fix has its own line, for copying."""
    groups = sorted(_grouped(findings), key=lambda group: _LEVELS.index(group[0].level))
    lines = []
    for first, *rest in groups:
        lines.append(f"{first.level:<{len(_INDENT)}}{first.subject}: {first.message}")
        lines += [f"{_INDENT}  {finding.message}" for finding in rest]
        if first.fix:
            lines.append(f"{_INDENT}fix: {first.fix}")
    levels = Counter(group[0].level for group in groups)
    verdict = "Not ready" if levels["failure"] else "Ready"
    totals = f"{counted(levels['failure'], 'failure')}, {counted(levels['warning'], 'warning')}"
    return "\n".join([*map(printable, lines), "", f"{verdict}: {totals}."])


def _grouped(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Group the findings that have the same subject and fix. The worst of each group comes first."""
    groups: dict[tuple[str, str | None, bool], list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        groups.setdefault((finding.subject, finding.fix, finding.level == "ok"), []).append(finding)
    return [sorted(group, key=lambda finding: -_LEVELS.index(finding.level)) for group in groups.values()]
