"""The next version of a set, from a change to it."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from pydantic import ValidationError

from geowatch.api.plan import Plan
from geowatch.errors import BadInput, NotFound
from geowatch.keys.salted import MAX_NOTE, Entry, SaltedSet, canonical_cell
from geowatch.spatial.grids import GRIDS
from geowatch.text import printable


class Signature(NamedTuple):
    who: str
    when: datetime
    why: str | None


def refusal(error: ValidationError) -> BadInput:
    first = error.errors()[0]
    where = "".join(f"{step}: " for step in first["loc"][:1])
    return BadInput(f"The change cannot be made: {where}{first['msg'].removeprefix('Value error, ')}.")


def checked_cell(text: str, scheme: str | None) -> str:
    """`scheme` is the grid of the topic's keys, where that is known."""
    cell = canonical_cell(text)
    # Many a mistyped H3 cell is a valid S2 token, of a cell a few centimetres wide.
    h3_shaped = len(cell) == 15 and cell.startswith("8")
    names = [scheme] if scheme in GRIDS else ["h3"] if h3_shaped else list(GRIDS)
    if all(GRIDS[name].size_of(cell) is None for name in names if name):
        raise BadInput(
            f"{printable(text, 40)} is not a cell of this topic's grid: copy one from `geowatch cells`, "
            "or ask `geowatch locate LAT LON`."
        )
    return cell


def listed_cells(current: SaltedSet, cells: Sequence[str]) -> list[str]:
    listed = current.by_cell()
    wanted = list(dict.fromkeys(map(canonical_cell, cells)))
    for cell in wanted:
        if cell not in listed:
            raise NotFound(
                f"{printable(cell, 40)} is not salted on {current.topic}: `geowatch salt list` shows what is."
            )
    return wanted


def draft(current: SaltedSet, plan: Plan, signature: Signature, restores: int | None = None) -> SaltedSet:
    """The set with the plan's changes made. It keeps the `version` that it builds on."""
    removals = set(listed_cells(current, plan.removals))
    entries = {cell: entry for cell, entry in current.by_cell().items() if cell not in removals}
    touched = [*removals, *(entry.cell for entry in plan.changes)]
    if len(set(touched)) < len(touched):
        raise BadInput("The plan names a cell twice: keep one change or removal for each.")
    signature = signature._replace(who=signature.who[:MAX_NOTE])
    for entry in plan.changes:
        entries[entry.cell] = _signed(entry, entries.get(entry.cell), signature, plan.partitions)
    try:
        return SaltedSet(
            topic=current.topic,
            version=current.version,
            entries=tuple(entries.values()),
            predicted_cv=plan.cv_after,
            restores=restores,
            **signature._asdict(),
        )
    except ValidationError as error:
        raise refusal(error) from None


def _signed(entry: Entry, old: Entry | None, signature: Signature, partitions: int) -> Entry:
    """Adoption is measured from `when`, so it moves only when the keys do."""
    same_keys = old is not None and old.routes_like(entry)
    return entry.model_copy(
        update={
            "who": signature.who,
            "when": old.when if old and same_keys else signature.when,
            "why": entry.why or signature.why,
            "partitions": entry.partitions or partitions,
        }
    )
