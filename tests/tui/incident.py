"""API responses for a fixed incident: Midtown skews one topic, and the areas layer is out of date."""

import json
import math
from datetime import UTC, datetime, timedelta

import h3

from geowatch.api import deadletters as dlq
from geowatch.api.cells import Cell, Cells, EventFields, PartitionShare
from geowatch.api.handover import Handover, Overtaken, PartitionHandover
from geowatch.api.incidents import Comparison, Incident, IncidentEvent, Incidents, PastRate, Usual, UsualCell
from geowatch.api.plan import HandoverPrediction, Plan, Prediction
from geowatch.api.salting import Adoption, Change, Changes, EntryAdoption
from geowatch.api.state import (
    BrokerState,
    ChangeMark,
    Evidence,
    GroupHistory,
    GroupState,
    History,
    PartitionLag,
    PartitionState,
    Pipeline,
    State,
    TopicState,
)
from geowatch.api.validator import InputPartition, Layer, RuleCount, ValidatorState, Worker
from geowatch.keys.salted import Entry

NOW = datetime(2026, 3, 1, 3, 15, tzinfo=UTC)
TOPIC, DLQ = "spatial.validated", "spatial.dlq"
MIDTOWN = "872a100d6ffffff"
PLACES = ["Midtown", "Chelsea", "Upper East Side", "Murray Hill", "Astoria", "SoHo", "Harlem", "Greenpoint"]
RECORD_BYTES = 130
RATES = [61, 48, 95, 33, 742, 58, 410, 72, 120, 41, 66, 54]


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


def group(name, verdict, summary, rates, capacity, **more):
    lags = [
        PartitionLag(
            partition=n,
            committed=1000,
            lag=(rate - capacity) * 360 if rate > capacity else rate // 9,
            lag_seconds=(rate - capacity) * 360 / rate if rate > capacity else 0.1,
            consume_rate=min(rate, capacity),
            trend="growing" if rate > capacity else "steady",
            falling_behind=rate > capacity,
            owner=f"{name}-{n % 3}",
        )
        for n, rate in enumerate(rates)
    ]
    lag, seconds = sum(partition.lag for partition in lags), max(partition.lag_seconds for partition in lags)
    figures = {"lag": lag, "lag_seconds": seconds, "members": 3, "partitions": lags}
    return GroupState(group=name, verdict=verdict, summary=summary, **figures | more)


def skew(rates):
    mean = sum(rates) / len(rates)
    return math.sqrt(sum((rate - mean) ** 2 for rate in rates) / len(rates)) / mean, max(rates) / mean


def topic(name, rates, groups, byte_rates=None):
    byte_rates = byte_rates or [rate * RECORD_BYTES for rate in rates]
    partitions = [
        PartitionState(partition=n, start_offset=0, end_offset=9000, rate=rate, byte_rate=byte_rates[n])
        for n, rate in enumerate(rates)
    ]
    (cv, peak), (byte_cv, byte_peak) = skew(rates), skew(byte_rates)
    return TopicState(
        topic=name,
        rate=sum(rates),
        skew_cv=cv,
        peak_ratio=peak,
        byte_rate=sum(byte_rates),
        byte_skew_cv=byte_cv,
        byte_peak_ratio=byte_peak,
        partitions=partitions,
        groups=groups,
    )


def pipeline(level="ok", cause=None, summary="The validator rejects 2% of the events."):
    topics = {"input_topic": "spatial.raw", "output_topic": TOPIC}
    return Pipeline(level=level, cause=cause, summary=summary, group="geowatch-validator", **topics)


def many_rates(count):
    return [900 if n == count // 3 else 40 + n * 37 % 50 for n in range(count)]


def state(rates=RATES):
    summary = (
        f"Partition {rates.index(max(rates))} is 4 min behind and growing. Midtown ({MIDTOWN}) is 71% of its "
        "traffic. More consumers will not help: apply the plan."
    )
    evidence = Evidence(
        lines=[
            f"{max(rates)} records/s arrive on partition {rates.index(max(rates))}, and 220/s are committed.",
            "The group usually commits every 5 s. Its last commit was 2 s ago.",
        ]
    )
    hot_cell = {"cause": "hot_cell", "evidence": evidence, "useful_members": 3}
    even = [30, 32, 29, 31]
    topics = [
        topic("scooters", even, [group("billing", "healthy", "Keeping up.", even, 100)]),
        topic(
            TOPIC,
            rates,
            [
                group("archive", "healthy", "Keeping up.", rates, 2000),
                group("dispatch", "skewed", summary, rates, 220, **hot_cell),
            ],
        ),
    ]
    broker = BrokerState(up=True, kind="kafka", address="kafka-1:9092")
    return State(
        generated_at=ago(2), age_seconds=2, interval=5, broker=broker, pipeline=pipeline(), topics=topics
    )


def troubled_state():
    """Half of the events are rejected, one topic is skewed in bytes, and a share group is too small."""
    even, sizes = [50] * 6, [6500, 6500, 6500, 6500, 156_000, 6500]
    heavy = group(
        "tiles",
        "skewed",
        "Partition 4 gets 24× the bytes of the others, but no more records. SoHo causes 70% of them.",
        [50, 50, 50, 50, 80, 50],
        50,
        cause="bytes",
        evidence=Evidence(lines=["Partition 4 gets 156k bytes/s, and the others 6.5k."]),
    )
    shared = group(
        "notify",
        "under_scaled",
        "Every partition is falling behind. Add members.",
        even,
        45,
        cause="too_few_consumers",
        share_group=True,
        useful_members=5,
    )
    lost = group("audit", "healthy", "1,200 records were deleted unread.", even, 99, cause="records_lost")
    summary = "The validator rejects 51% of the events, most for STR_CRS_001. See `geowatch dlq summary`."
    topics = [topic("shapes", even, [heavy], sizes), topic("orders", even, [lost, shared])]
    return state().model_copy(
        update={"topics": topics, "pipeline": pipeline("critical", "rejections", summary)}
    )


def large_state(max_partitions=None, selected=None, *, topics=100, groups=10, more=0):
    """Groups of 100 partitions. As in the exporter, the first and the selected get their partitions."""
    rates = [900 + more] + [100 + more + n % 7 for n in range(99)]
    whole = group("", "healthy", "Keeping up.", rates, 2000, evidence=state().topics[1].groups[1].evidence)

    def reader(name, number):
        fields = {"group": f"group-{number:04}", "lag": 10_000 - number, "summary": f"Summary {number:04}."}
        left_out = max_partitions is not None and 100 * number >= max_partitions
        if left_out and (name, fields["group"]) != selected:
            fields |= {"partitions": [], "partitions_omitted": True}
        return whole.model_copy(update=fields)

    template = topic("", rates, [])
    named = {f"topic-{n:03}": range(n * groups, (n + 1) * groups) for n in range(topics)}
    found = [
        template.model_copy(update={"topic": name, "groups": [reader(name, number) for number in numbers]})
        for name, numbers in named.items()
    ]
    return state().model_copy(update={"topics": found})


def history(name=TOPIC, partition=None):
    minutes = [minute for minute in range(61) if not 10 < minute < 18]
    surge = [min(max(minute - 35, 0) / 10, 1) for minute in minutes]
    lags = [max(minute - 40, 0) ** 2 * 640 for minute in minutes]
    return History(
        topic=name,
        partition=partition,
        times=[ago(3600 - 60 * minute) for minute in minutes],
        rate=[900 + 900 * part + minute * 13 % 5 * 20 for part, minute in zip(surge, minutes, strict=True)],
        skew_cv=[0.2 + 1.15 * part for part in surge],
        groups=[GroupHistory(group="dispatch", lag=lags, lag_seconds=[lag / 1000 for lag in lags])],
        changes=[ChangeMark(at=ago(900), text="Version 2: Midtown")],
    )


def cells(name=TOPIC, partition=None, count=61, by="records"):
    rings = (sorted(h3.grid_ring(MIDTOWN, ring)) for ring in range(45))
    ids = [cell for _, cell in zip(range(count), (c for ring in rings for c in ring), strict=False)]
    found = []
    for n, cell in enumerate(ids):
        rate, (lat, lon) = 527 / (n + 1) ** 1.15, h3.cell_to_latlng(cell)
        size = RECORD_BYTES * (24 if n == 5 else 1)
        on = 4 if n % 5 == 0 else (n * 6 + n // 2) % 12
        found.append(
            Cell(
                cell=cell,
                rate=rate,
                margin=rate / 12,
                share=rate / 1800,
                byte_rate=rate * size,
                byte_share=rate * size / 436_000,
                fair_shares=rate / 150,
                trend="steady" if n else "rising",
                lat=lat,
                lon=lon,
                place=PLACES[n] if n < len(PLACES) else f"District {n}",
                partitions=[
                    PartitionShare(
                        partition=on,
                        share=1,
                        of_partition=min(rate / RATES[on], 1),
                        of_partition_bytes=min(rate * size / 298_000, 1),
                    )
                ],
            )
        )
    if by == "bytes":
        found.sort(key=lambda cell: -cell.byte_rate)
    return Cells(
        topic=name,
        scheme="h3",
        source="key",
        resolution=7,
        partitioners={"murmur2": 1},
        window_seconds=60,
        sampled_records=18_400,
        total_cells=count,
        fields=EventFields(
            position=["geometry"], time="ts", entity="vehicle_id", detected=["position", "time"]
        ),
        cells=[cell for cell in found if partition in (None, cell.partitions[0].partition)],
    )


CHELSEA = cells().cells[1].cell
ENTRIES = [
    Entry(topic=TOPIC, cell=MIDTOWN, by="entity", salts=(3, 8, 11, 14), who="oncall", why="Stadium crowd"),
    Entry(topic=TOPIC, cell=CHELSEA, by="entity", salts=(5,), who="oncall", pinned_until=ago(-7200)),
]


def usual():
    past = {"yesterday": PastRate(rate=96), "last_week": PastRate(rate=12, at_most=True)}
    return Usual(topic=TOPIC, cells=[UsualCell(cell=MIDTOWN, place="Midtown", rate=527, **past)])


def incidents():
    result = Comparison(name="Skew (CV)", predicted="0.09", measured="0.11")
    change = {"who": "oncall", "why": "Stadium crowd", "results": [result]}
    events = [
        IncidentEvent(at=ago(1500), kind="verdict", text="dispatch is skewed (hot_cell)."),
        IncidentEvent(at=ago(900), kind="change", text="Version 2 salts Midtown by entity.", **change),
        IncidentEvent(at=ago(700), kind="exporter", text="The exporter started."),
        IncidentEvent(at=ago(600), kind="verdict", text="dispatch is draining."),
    ]
    skewed = Incident(
        id=7,
        topic=TOPIC,
        group="dispatch",
        verdict="skewed",
        cause="hot_cell",
        summary="Partition 4 is 40 s behind and growing. Midtown is 71% of its traffic.",
        started_at=ago(1500),
        ended_at=None,
        peak_lag=256_000,
        peak_lag_seconds=250,
        events=events,
    )
    earlier = {"id": 6, "topic": "scooters", "group": "billing", "verdict": "stopped", "cause": "no_members"}
    earlier |= {"summary": "The group has no members.", "started_at": ago(90_000), "ended_at": ago(89_400)}
    return Incidents(incidents=[skewed, skewed.model_copy(update={**earlier, "peak_lag": 900, "events": []})])


def plan():
    return Plan(
        topic=TOPIC,
        base_version=2,
        partitions=12,
        cv_before=1.35,
        cv_after=0.09,
        peak_before=4.9,
        peak_after=1.1,
        rates_before=RATES,
        rates_after=[161, 148, 145, 133, 168, 158, 165, 142, 150, 141, 136, 153],
        spread_share=0.29,
        changes=ENTRIES,
        places={MIDTOWN: "Midtown", CHELSEA: "Chelsea"},
        window_seconds=60,
        sampled_records=18_400,
        summary="2 changes bring the busiest partition from 4.9× the mean to 1.1×.",
        groups=["archive", "dispatch"],
        costs=[
            "Midtown keeps each vehicle's events in order, but no longer the whole cell's.",
            "The backlog stays where it is. Until it drains, new events can overtake old ones.",
        ],
        downstream=[Prediction(topic="spatial.enriched", cv_before=1.35, cv_after=0.09)],
        handover="immediate",
        ordered=HandoverPrediction(recovery_seconds=130, recovers=True, overtaking_events=0),
        immediate=HandoverPrediction(recovery_seconds=62, recovers=True, overtaking_events=11_200),
    )


def adoption():
    entries = [
        EntryAdoption(entry=ENTRIES[0], place="Midtown", rate=527, salted_share=1, state="full"),
        EntryAdoption(entry=ENTRIES[1], place="Chelsea", rate=237, salted_share=0.6, state="partial"),
    ]
    summary = "Only some producers follow the salted set, so Chelsea's events are out of order."
    return Adoption(
        topic=TOPIC,
        version=2,
        state="partial",
        summary=summary,
        predicted_cv=0.09,
        measured_cv=0.34,
        entries=entries,
    )


def changes():
    return Changes(
        topic=TOPIC,
        changes=[
            Change(version=2, who="oncall", when=ago(300), why="Stadium crowd", added=[MIDTOWN]),
            Change(version=1, who="deploy", when=ago(200_000), why=None, added=[CHELSEA]),
        ],
    )


def validator():
    counts = {"STR_AOI_001": (18_250, 41.5), "STR_PARSE_001": (310, 0.4), "STR_CRS_001": (12, 0)}
    return ValidatorState(
        input_topic="spatial.raw",
        output_topic=TOPIC,
        dlq_topic=DLQ,
        group="geowatch-validator",
        valid=4_310_000,
        rejected=18_572,
        rate=1842,
        rejected_share=0.023,
        latency_p50=0.012,
        latency_p99=0.087,
        rate_history=[900 + 15 * n + n * 13 % 5 * 20 for n in range(60)],
        rejected_rate_history=[2 + n % 2 if n < 40 else 40 + n % 4 for n in range(60)],
        rules=[
            RuleCount(rule=r, mode="reject", total=total, rate=rate) for r, (total, rate) in counts.items()
        ],
        workers=[Worker(number=n, pid=4100 + n, state="running", rate=921) for n in range(2)],
        layer=Layer(source="zones.geojson", areas=263, age_seconds=260_000),
        partitions=[
            InputPartition(partition=n, latency_p50=0.012, latency_p99=0.06 + n / 200, rejected=1540 + n)
            for n in range(12)
        ],
    )


def troubled_validator():
    """A handover holds two partitions, a quota slows a worker, and some of the input was lost earlier."""
    state = validator()
    awaited = {"version": 2, "target": 3, "awaited_group": "dispatch", "awaited_partition": 4}
    held = [
        PartitionHandover(partition=4, phase="holding", seconds=48, held_records=35_600, **awaited),
        PartitionHandover(partition=6, phase="waiting", seconds=50, **awaited),
    ]
    measured = Overtaken(version=3, group="dispatch", events=0, final=False)
    damaged = state.partitions[9].model_copy(update={"lost": 1200, "delivery_errors": 2})
    slowed = state.workers[1].model_copy(update={"error": "A Kafka quota delays its writes."})
    changes = {
        "exactly_once": True,
        "rekey": True,
        "handover": Handover(version=3, timeout_seconds=300, partitions=held, overtaken=[measured]),
        "lost_records": 1200,
        "input_resets": {"expired": 1, "truncated": 1},
        "throttled_seconds": 14,
        "partitions": [damaged if work.partition == 9 else work for work in state.partitions],
        "workers": [state.workers[0], slowed],
    }
    return state.model_copy(update=changes)


def summary():
    rules = [
        dlq.RuleSeries(rule="STR_AOI_001", total=18_250, counts=[0] * 20 + [1800 + n * 5 for n in range(10)]),
        dlq.RuleSeries(rule="STR_PARSE_001", total=310, counts=[n * 7 % 20 for n in range(30)]),
    ]
    times = [ago(1800 - 60 * n) for n in range(30)]
    return dlq.Summary(topic=DLQ, records=18_560, counted=18_560, times=times, rules=rules)


def letter(offset):
    outside = offset % 4 != 1
    return dlq.Letter(
        partition=0,
        offset=offset,
        time=ago(250 - offset),
        rule="STR_AOI_001" if outside else "STR_PARSE_001",
        reason="No operating area covers (-73.7781, 40.6413)." if outside else "The value is not JSON.",
        replayed=offset % 7 == 0,
        key=MIDTOWN,
        size=131,
        source=dlq.Source(topic="spatial.raw", partition=4, offset=88_000 + offset),
    )


def detail(dead_letter):
    point = {"type": "Point", "coordinates": [-73.7781, 40.6413]}
    event = {
        "event_id": f"e{dead_letter.offset}",
        "ts": "2026-03-01T03:14:00Z",
        "crs": 4326,
        "geometry": point,
    }
    headers = [("rule", dead_letter.rule), ("source_topic", "spatial.raw"), ("trace", None)]
    payload = json.dumps(event, indent=2)
    return dlq.LetterDetail(
        **dead_letter.model_dump(), headers=headers, payload=payload, payload_format="json"
    )


DRY_RUN = (
    "Of 250 dead letters, 180 are now valid and 150 would be sent to spatial.raw. "
    "They are 1 s to 4 min old and will arrive out of order, after newer events."
)


def job(dry_run, state="done"):
    running = state == "running"
    return dlq.Job(
        id="dry" if dry_run else "real",
        topic=DLQ,
        state=state,
        dry_run=dry_run,
        who="oncall",
        started_at=NOW,
        progress=0.4 if running else 1,
        matched=100 if running else 250,
        would_pass=72 if running else 180,
        sent=60 if running else 150,
        skipped={"still_failing": 28, "already_replayed": 12}
        if running
        else {"still_failing": 70, "already_replayed": 30},
        oldest=ago(250),
        newest=ago(1),
        summary="Sent 60 of 100 dead letters to spatial.raw." if running else DRY_RUN,
    )
