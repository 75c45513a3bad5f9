"""The rules on a file of JSON Lines, in constant memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from geowatch.errors import BadInput
from geowatch.feed.jsonlines import json_lines
from geowatch.feed.lines import TextLines
from geowatch.validation.checker import Checker
from geowatch.validation.outcomes import Outcome

_BATCH_EVENTS = 2000
_BATCH_BYTES = 4 << 20


def check_file(path: Path, checker: Checker) -> Iterator[tuple[int, Outcome]]:
    """Each line's number and outcome. Blank lines are counted, but are no events."""
    with TextLines(path, checker.settings.max_bytes) as source:
        for count, batch in enumerate(_batches(json_lines(source.name, source))):
            if count == 0 and _is_table(path, batch):
                raise BadInput(
                    f"{source.name} is a table, not JSON Lines. To check the events that it would give: "
                    "geowatch feed FILE --dry-run | geowatch validate -"
                )
            yield from zip(batch, checker.check(list(batch.values())), strict=True)


def _is_table(path: Path, batch: dict[int, bytes]) -> bool:
    named_so = {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}
    return bool(named_so) and not any(value.startswith(b"{") for value in batch.values())


def _batches(lines: Iterable[tuple[int, bytes]]) -> Iterator[dict[int, bytes]]:
    batch: dict[int, bytes] = {}
    held = 0
    for number, value in lines:
        batch[number] = value
        held += len(value)
        if len(batch) == _BATCH_EVENTS or held >= _BATCH_BYTES:
            yield batch
            batch, held = {}, 0
    if batch:
        yield batch
