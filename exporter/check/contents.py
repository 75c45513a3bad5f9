"""Checks the latest records of each topic: whether their keys are cells, and whether they pass the rules."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from exporter.monitor.watchlist import Watchlist
from exporter.sampling.sampler import USUAL_RESOLUTION
from geowatch.analysis.attribution.cells import Attribution, attribute
from geowatch.analysis.attribution.sample import SampledRecord, fetch_of, pool
from geowatch.brokers import Broker, BrokerError, Denied, Finding, Record, Topic
from geowatch.config.daemon import Config
from geowatch.config.monitor import StreamSettings
from geowatch.config.rules import RuleSettings
from geowatch.spatial.grids import GRIDS
from geowatch.text import counted, printable
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker
from geowatch.validation.position import read_position

MAX_TOPICS = 20
MAX_PARTITIONS = 16
MAX_RECORDS = 50
WARN_INVALID_SHARE = 0.25

Latest = dict[int, list[Record]]


async def check_records(
    config: Config, broker: Broker, watchlist: Watchlist, watched: Mapping[str, Topic], areas: Areas | None
) -> list[Finding]:
    """Check the watched topics. Streams with `sample = false` are not read."""
    validator = config.validator
    sampled = [name for name in watched if watchlist.streams(name)[0].sample]
    sampled.sort(key=lambda name: name not in watchlist.named)
    findings = []
    for name in sampled[:MAX_TOPICS]:
        subject = f"keys of {name}"
        try:
            latest = await _read_latest(broker, name)
        except Denied:
            continue  # Another finding reports the missing permission.
        except BrokerError as error:
            findings.append(Finding("warning", subject, str(error), "Fix that, and run the check again."))
            continue
        if not latest:
            findings.append(Finding("ok", subject, "The topic has no records yet."))
            continue
        traffic = _attribute(latest, watched[name], watchlist.streams(name)[0], validator or RuleSettings())
        findings.append(_keys_finding(subject, traffic, watched[name]))
        if validator is not None and name == validator.input_topic:
            findings.append(_rules_finding(f"events of {name}", Checker(validator, areas), latest))
    if len(sampled) > MAX_TOPICS:
        skipped = counted(len(sampled) - MAX_TOPICS, "more topic")
        findings.append(Finding("ok", "keys", f"{skipped} not read."))
    return findings


async def _read_latest(broker: Broker, topic: str) -> Latest:
    watermarks = await broker.watermarks([topic])
    largest = sorted(
        watermarks, key=lambda partition: watermarks[partition].start - watermarks[partition].end
    )
    latest = {}
    for partition in largest[:MAX_PARTITIONS]:
        marks = watermarks[partition]
        read = await broker.read_back(partition, marks.start_position, marks.end_position, MAX_RECORDS)
        if read.records:
            latest[partition.number] = read.records
    return latest


def _attribute(latest: Latest, topic: Topic, stream: StreamSettings, rules: RuleSettings) -> Attribution:
    """Find the records' cells as the sampler does, but give every record the same weight."""

    def sampled(record: Record) -> SampledRecord:
        position = read_position(record.value, rules)
        return SampledRecord(record.key, (position.lat, position.lon) if position else None)

    resolution = USUAL_RESOLUTION if stream.resolution is None else stream.resolution
    fetches = [
        fetch_of(number, 0, 1, map(sampled, records), resolution) for number, records in latest.items()
    ]
    counts = np.array([len(latest.get(number, ())) for number in range(max(topic.partitions) + 1)], float)
    return attribute(pool(fetches, counts, 0, 1), stream.grid)


def _keys_finding(subject: str, traffic: Attribution, topic: Topic) -> Finding:
    sample = traffic.sample
    example = next((f"such as {printable(key, 40)}" for key in sample.keys if key is not None), None)
    if traffic.source != "key":
        keys = f"Keys {example} are not cells" if example else "Records have no keys"
        if traffic.source == "payload":
            return Finding("ok", subject, f"{keys}. Places come from the events; salting does not apply.")
        fix = "Set grid under [[streams]] if the keys are cells; else set sample = false."
        return Finding(
            "warning", subject, f"{keys}, and no event has a position: no place can be named.", fix
        )
    grid, share = GRIDS[traffic.grid or "h3"], float((traffic.cell >= 0).mean())
    salted = float(traffic.salted_rate.sum() / len(sample))
    cells = (
        f"{share:.0%} of the last {len(sample):,} are {grid.name} cells at {grid.size_name} {traffic.size}"
    )
    cells += f", such as {traffic.cells[0]}" + (f"; {salted:.0%} are salted" if salted else "")
    if topic.unsaltable:
        return Finding("ok", subject, f"{cells}. {topic.unsaltable}")
    if traffic.mix is None:
        fix = "Have producers choose the partition by key, with their client's default partitioner."
        return Finding(
            "warning", subject, f"{cells}. No known partitioner matches: salts cannot be planned.", fix
        )
    if len(topic.partitions) == 1:
        return Finding("ok", subject, f"{cells}.")
    return Finding("ok", subject, f"{cells}. Their partitions match {' and '.join(traffic.mix)}.")


def _rules_finding(subject: str, checker: Checker, latest: Latest) -> Finding:
    values = [record.value for records in latest.values() for record in records]
    failures = [failure for failure in checker.check(values).failures if failure]
    message = f"{len(values) - len(failures):,} of the last {len(values):,} are valid."
    if len(failures) <= WARN_INVALID_SHARE * len(values):
        return Finding("ok", subject, message)
    ((rule, count),) = Counter(failure.rule for failure in failures).most_common(1)
    reason = next(failure.reason for failure in failures if failure.rule == rule)
    fix = "Check the field names and the areas under [validator], or these events become dead letters."
    return Finding("warning", subject, f"{message} {count:,} fail {rule}: {printable(reason, 200)}", fix)
