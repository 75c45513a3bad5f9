"""Prints plans, the salted set and its history."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from geowatch.cli.output import figure, print_json, print_table, say
from geowatch.text import compact, counted, duration

if TYPE_CHECKING:
    from geowatch.api.handover import Handover
    from geowatch.api.plan import Plan
    from geowatch.api.salting import Adoption, Change, Changes, EntryAdoption, Salted
    from geowatch.keys.salted import Entry

_SALTS_SHOWN = 8


def show_outcome(
    plan: "Plan", salted: "Salted | None", as_json: bool, how_to_apply: str, program: str | None
) -> None:
    """Print a plan and its result. `salted` is the new set, or None if the plan was not applied.

    `program` starts the commands in the hint on what to do next. With None, there is no such hint.
    """
    if as_json:
        print_json(salted or plan)
        return
    _show_plan(plan)
    if salted is not None and salted.version != plan.base_version:
        say(f"\nStored as version {salted.version}, with {counted(len(salted.entries), 'salted cell')}.")
        if program:
            say(f"`{program} salt list` shows whether it is followed; `{program} salt undo` reverts it.")
    elif plan.changes or plan.removals:
        say(f"\nNothing was changed: {how_to_apply}.")


def _show_plan(plan: "Plan") -> None:
    if plan.handovers:
        _show_handovers(plan)
    say(f"{plan.topic}: {plan.summary}" if plan.topic else plan.summary)
    if plan.changes or plan.removals:
        rows: list[tuple[str | None, ...]] = []
        rows += [(new.kind, new.cell, plan.places.get(new.cell), _salts(new)) for new in plan.changes]
        rows += [("remove", cell, plan.places.get(cell), "") for cell in plan.removals]
        say()
        print_table(["CHANGE", "CELL", "PLACE", "SALTS"], rows)
        if plan.cv_before is not None:
            say()
            _show_prediction(plan)
    elif plan.sampled_records:
        say(_sample_size(plan))
    for title, sentences in (("Costs", plan.costs), ("Advice", plan.advice)):
        if sentences:
            say("\n".join([f"\n{title}:", *(f"  - {sentence}" for sentence in sentences)]))
    if plan.resolutions and plan.outcome != "even":
        say("\nWith no salts, and keys set by validator.key_resolution:")
        finer = [(other.resolution, figure(other.cv), figure(other.peak)) for other in plan.resolutions]
        print_table([">RESOLUTION", ">SKEW (CV)", ">BUSIEST / MEAN"], finer)
    if plan.groups and plan.costs:
        say(f"\nGroups affected: {', '.join(plan.groups)}")


def _show_handovers(plan: "Plan") -> None:
    both = plan.handovers
    titles = [f">{mode.upper()}{' (CHOSEN)' * (mode == plan.handover and len(both) > 1)}" for mode in both]
    rows = [
        ("time to recover", *(prediction.recovery_text for prediction in both.values())),
        ("events out of order", *(prediction.overtaking_text for prediction in both.values())),
    ]
    print_table(["HANDOVER", *titles], rows)
    other = next((mode for mode in both if mode != plan.handover), None)
    choice = plan.only_immediate or f"Choose the other with --handover {other}."
    say(" ".join(filter(None, [plan.recovery_note, choice])) + "\n")


def _show_prediction(plan: "Plan") -> None:
    rows = [
        ("skew (CV)", plan.cv_before, plan.cv_after),
        ("busiest / mean", plan.peak_before, plan.peak_after),
    ]
    if plan.balance == "bytes":
        rows.append(("skew in bytes (CV)", plan.byte_cv_before, plan.byte_cv_after))
        rows.append(("busiest / mean in bytes", plan.byte_peak_before, plan.byte_peak_after))
    rows += [(f"skew of {other.topic}", other.cv_before, other.cv_after) for other in plan.downstream]
    print_table(["", ">BEFORE", ">AFTER"], [(name, figure(old), figure(new)) for name, old, new in rows])
    say(f"{_sample_size(plan)} Traffic split or salted by entity: {figure(plan.spread_share, '.0%')}.")


def _sample_size(plan: "Plan") -> str:
    return f"From {counted(plan.sampled_records, 'record')} sampled over {duration(plan.window_seconds)}."


def show_adoption(report: "Adoption") -> None:
    say(f"{report.topic}, version {report.version}: {report.summary}")
    if report.auto:
        say(report.auto.summary)
    if report.handover and report.handover.pending:
        _show_held(report.handover)
    figures = report.result.comparison if report.result else []
    if report.entries:
        figures.append(("skew (CV)", figure(report.predicted_cv), figure(report.measured_cv)))
    if figures:
        say()
        print_table(["LAST CHANGE", ">PREDICTED", ">MEASURED"], figures)
    if report.entries:
        say()
        rows = [_adoption_row(row, held=report.holds(row)) for row in report.entries]
        print_table(["CELL", "PLACE", "KIND", "SALTS", ">RATE", ">SALTED", "FOLLOWED", "WHO", "PINNED"], rows)
    for note in [*report.notes, *(f"{row.entry.cell}: {row.flag}" for row in report.entries if row.flag)]:
        say(f"! {note}")


def _show_held(handover: "Handover") -> None:
    rows = [
        (
            state.partition,
            state.phase,
            duration(state.seconds),
            figure(state.held_records, ","),
            state.awaited_group,
            state.awaited_partition,
        )
        for state in handover.partitions
    ]
    say()
    print_table([">INPUT PARTITION", "PHASE", ">FOR", ">HELD", "AWAITED GROUP", ">ON PARTITION"], rows)


def _adoption_row(adoption: "EntryAdoption", *, held: bool) -> tuple[str | None, ...]:
    entry, rate = adoption.entry, None if adoption.rate is None else compact(adoption.rate)
    traffic = rate, figure(adoption.salted_share, ".0%"), "held" if held else adoption.state
    return (
        entry.cell,
        adoption.place,
        entry.kind,
        _salts(entry),
        *traffic,
        entry.who,
        _time(entry.pinned_until),
    )


def show_history(past: "Changes") -> None:
    from geowatch.api.salting import Change

    rows = [
        (
            row.version,
            _time(row.when),
            row.who,
            _cells(row) if isinstance(row, Change) else f"({row.label})",
            row.why,
        )
        for row in past.timeline
    ]
    if rows:
        print_table([">VERSION", "WHEN", "WHO", "CELLS", "WHY"], rows)
    else:
        say(f"The salted set of {past.topic} has never been changed.")


def _cells(change: "Change") -> str:
    marked = (("+", change.added), ("~", change.changed), ("-", change.removed))
    cells = [mark + cell for mark, listed in marked for cell in listed]
    return " ".join(cells[:3]) + (f" and {len(cells) - 3:,} more" if len(cells) > 3 else "")


def _salts(entry: "Entry") -> str:
    more = len(entry.salts) - _SALTS_SHOWN
    return ",".join(map(str, entry.salts[:_SALTS_SHOWN])) + (f" +{more}" if more > 0 else "")


def _time(moment: datetime | None) -> str | None:
    return None if moment is None else f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"
