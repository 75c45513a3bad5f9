"""`geowatch-exporter --check`: what would stop the exporter or leave it with less to show, and each fix.

It reads only: it creates no topic, writes no record and joins no group.
"""

import asyncio
import logging

from exporter.assembly import Assembly
from exporter.check import contents, files, streams
from exporter.check.report import exit_code, report
from exporter.monitor.watchlist import Watchlist
from geowatch.brokers import Broker, BrokerError, BrokerSettings, Finding
from geowatch.config.daemon import Config
from geowatch.validation.areas.index import Areas


async def run_check(config: Config) -> int:
    """Prints the findings. Returns 1 if any is a failure, else 0."""
    logging.disable(logging.WARNING)  # Whatever would be logged is among the findings.
    try:
        findings = await examine(config)
    finally:
        logging.disable(logging.NOTSET)
    print(report(findings))
    return exit_code(findings)


async def examine(config: Config) -> list[Finding]:
    findings = [files.config_finding(config), files.api_finding(config.http)]
    areas, of_areas = await asyncio.to_thread(files.areas_findings, config.validator)
    findings += of_areas
    async with BrokerSettings.of(config).connect() as broker:
        try:
            await _examine_broker(config, broker, areas, findings)
        except BrokerError as error:
            why = [finding for finding in await broker.diagnose([]) if finding.level != "ok"]
            findings += why
            if not exit_code(why):
                findings.append(Finding("failure", "connection", str(error), "Run the check again."))
    return findings


async def _examine_broker(
    config: Config, broker: Broker, areas: Areas | None, findings: list[Finding]
) -> None:
    """Adds to `findings` as it goes, so that they survive an outage midway."""
    watchlist = Watchlist(config)
    needs = [need for service in Assembly(config, broker).services for need in service.needs()]
    visible = await broker.topics({need.name for need in needs if need.kind == "topic"})
    if watchlist.patterns:
        visible |= await broker.topics()
    watched = {name: topic for name, topic in sorted(visible.items()) if watchlist.streams(name)}
    findings += await broker.diagnose(streams.all_needs(config, needs, visible))
    findings += await streams.own_topics(config, broker, visible)
    findings += streams.patterns(config, watched)
    findings += await streams.groups(broker, watchlist, watched)
    findings += await contents.look_inside(config, broker, watchlist, watched, areas)
