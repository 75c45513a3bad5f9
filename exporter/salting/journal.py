"""Stores the decisions of `auto_salt` beside the salted sets, so that all exporters share them.

Each is an empty set for a topic that cannot exist. Followers of every release ignore other topics' sets.
"""

import contextlib
import json
import secrets

from pydantic import BaseModel, ValidationError

from exporter.salting.store import Store
from geowatch.api.salting import AutoDecision
from geowatch.keys.stored import FORMAT, StoredSet

_SWITCHES = ("on", "off", "stop")


class _Record(BaseModel):
    decision: AutoDecision


class Journal:
    def __init__(self, store: Store) -> None:
        self._store = store

    def decisions(self, topic: str) -> list[AutoDecision]:
        """Return the decisions as last read, newest first."""
        return [decision for _, decision in self._records(topic)]

    def switch(self, topic: str) -> AutoDecision | None:
        """Return the last decision that switched `auto_salt` on or off."""
        return next((decision for decision in self.decisions(topic) if decision.action in _SWITCHES), None)

    async def add(self, topic: str, decision: AutoDecision) -> None:
        """Store the decision, and delete those beyond the history limit, except the last switch."""
        log, name = self._store.log, _name(topic)
        await log.catch_up()
        await log.create()
        kept = None if decision.action in _SWITCHES else self.switch(topic)
        surplus = self._records(topic)[self._store.settings.history - 1 :]
        tombstones = [(stored.key, None) for stored, old in surplus if stored.key and old != kept]
        fields = {"format": FORMAT, "topic": name, "version": 1, "entries": []}
        value = json.dumps(fields | {"decision": decision.model_dump(mode="json")}).encode()
        await log.append([*tombstones, (f"{name}/{secrets.token_hex(8)}".encode(), value)])

    def _records(self, topic: str) -> list[tuple[StoredSet, AutoDecision]]:
        records = []
        for stored in reversed(self._store.log.sets.ranked(_name(topic))):
            with contextlib.suppress(ValidationError):
                records.append((stored, _Record.model_validate_json(stored.value).decision))
        return records


def _name(topic: str) -> str:
    return f"#auto_salt:{topic}"
