"""Lists what each version changed, and finds the version that an undo restores."""

from collections.abc import Sequence

from geowatch.analysis.planning.auto import AUTHOR, PastChange
from geowatch.api.salting import Change
from geowatch.errors import Conflict
from geowatch.keys.salted import Entry, SaltedSet
from geowatch.keys.stored import StoredSet


def difference(old: SaltedSet, new: SaltedSet) -> tuple[list[Entry], list[str]]:
    """Return the entries to put and the cells to remove, to turn one set into the other."""
    before, after = old.by_cell(), new.by_cell()
    puts = [entry for cell, entry in after.items() if before.get(cell) != entry]
    return puts, [cell for cell in before if cell not in after]


def changes(history: Sequence[StoredSet]) -> list[Change]:
    """List the changes, newest first. The oldest version that is kept has nothing to be compared with."""
    found = []
    before: SaltedSet | None = None
    for stored in reversed(history):
        salted = stored.parse()
        if salted is None:
            reason = "it is in a newer format" if stored.newer_format else "the record is damaged"
            found.append(Change(version=stored.version or 0, who=None, when=None, why=f"Not read: {reason}."))
            continue
        if before is None:
            before = SaltedSet(topic=salted.topic) if salted.version == 1 else salted
        puts, removed = difference(before, salted)
        listed = before.by_cell()
        change = Change(
            **salted.model_dump(
                include={"version", "who", "when", "why", "restores", "handover", "moved_share"}
            ),
            added=[entry.cell for entry in puts if entry.cell not in listed],
            changed=[entry.cell for entry in puts if entry.cell in listed],
            removed=removed,
        )
        found.append(change)
        before = salted
    return found[::-1]


def past_changes(history: Sequence[StoredSet]) -> list[PastChange]:
    """List the changes as the `auto_salt` policy needs them, newest first."""
    return [
        PastChange(
            change.when.timestamp(),
            change.who == AUTHOR,
            frozenset([*change.added, *change.changed, *change.removed]),
            change.moved_share or 0,
        )
        for change in changes(history)
        if change.when is not None
    ]


def origin(salted: SaltedSet) -> int:
    """Return the version in which these entries were first written."""
    return salted.version if salted.restores is None else salted.restores


def undo_target(current: SaltedSet, history: Sequence[StoredSet]) -> SaltedSet:
    """Find the set from before the last change that is not undone. Each undo goes one change further back."""
    undone = origin(current)
    if undone == 0:
        raise Conflict(f"There is no change to undo on {current.topic}.")
    if undone == 1:
        return SaltedSet(topic=current.topic)
    for stored in history:
        if (stored.version or 0) < undone and (salted := stored.parse()):
            return salted
    raise Conflict(f"The version before {undone} is no longer kept: add or remove the cells instead.")
