"""An async client for the state API, with one method for each route."""

import contextlib
from typing import Literal
from urllib.parse import quote

from geowatch.api import deadletters as dlq
from geowatch.api.cells import Cells
from geowatch.api.incidents import Incidents, Usual
from geowatch.api.model import Identity
from geowatch.api.plan import Balance, Plan
from geowatch.api.salting import (
    Adoption,
    AutoSalt,
    AutoSwitch,
    Changes,
    Location,
    Promotion,
    Proposal,
    Salted,
    Undo,
)
from geowatch.api.state import History, State
from geowatch.api.transport import Transport
from geowatch.api.validator import Refresh, ValidatorState
from geowatch.errors import BadInput, Conflict
from geowatch.keys.salted import HandoverMode, Require


def _path(*steps: object) -> str:
    return "".join(f"/{quote(str(step), safe='', errors='replace')}" for step in steps)


class Client(Transport):
    async def whoami(self) -> Identity:
        """Also ties this client to the exporter's cluster, if that has a name."""
        identity = await self.call(Identity, "GET", "/whoami")
        if self.cluster not in (None, identity.cluster):  # An older exporter does not check the name itself.
            raise Conflict(f"{self.endpoint.url} is not the exporter of {self.cluster}: check the URL.")
        self.cluster = identity.cluster
        return identity

    async def state(
        self, max_partitions: int | None = None, topic: str | None = None, group: str | None = None
    ) -> State:
        """Get lag, skew and verdicts. The arguments make the reply smaller; an older exporter sends all."""
        query = {"max_partitions": max_partitions, "topic": topic, "group": group}
        if any(value is not None for value in query.values()):
            with contextlib.suppress(BadInput):
                return await self.call(State, "GET", "/state", query)
        return await self.call(State, "GET", "/state")

    async def history(self, topic: str, partition: int | None = None) -> History:
        return await self.call(History, "GET", _path("topics", topic, "history"), {"partition": partition})

    async def incidents(self, topic: str | None = None, limit: int | None = None) -> Incidents:
        return await self.call(Incidents, "GET", "/incidents", {"topic": topic, "limit": limit})

    async def report(self, incident: int | None = None, format: Literal["html", "md"] = "html") -> bytes:
        """Get the report of an incident, by default the latest."""
        return await self.fetch("GET", _path("incidents", incident or "latest", "report"), {"format": format})

    async def usual(self, topic: str) -> Usual:
        return await self.call(Usual, "GET", _path("topics", topic, "usual"))

    async def cells(
        self,
        topic: str,
        limit: int | None = None,
        partition: int | None = None,
        by: Literal["records", "bytes"] = "records",
    ) -> Cells:
        """List the busiest cells. With `partition`, list the cells on it, by their traffic there."""
        query = {"limit": limit, "partition": partition, "by": None if by == "records" else by}
        return await self.call(Cells, "GET", _path("topics", topic, "cells"), query)

    async def map(self, topic: str, format: Literal["html", "geojson", "svg"] = "html") -> bytes:
        return await self.fetch("GET", _path("topics", topic, "map"), {"format": format})

    async def locate(self, topic: str, lat: float, lon: float, entity: str | None = None) -> Location:
        query = {"lat": lat, "lon": lon, "entity": entity}
        return await self.call(Location, "GET", _path("topics", topic, "locate"), query)

    async def plan(
        self,
        topic: str,
        require: Require | None = None,
        handover: HandoverMode | None = None,
        balance: Balance | None = None,
    ) -> Plan:
        query = {"require": require, "handover": handover, "balance": balance}
        return await self.call(Plan, "GET", _path("topics", topic, "plan"), query)

    async def switch_auto(self, topic: str, switch: AutoSwitch) -> AutoSalt:
        """Switch `auto_salt` off or on, for all exporters."""
        return await self.call(AutoSalt, "POST", _path("topics", topic, "auto"), body=switch)

    async def preview(self, topic: str, proposal: Proposal) -> Plan:
        """Make a plan from a proposal, without changing anything. Pass the result to `apply`."""
        return await self.call(Plan, "POST", _path("topics", topic, "preview"), body=proposal)

    async def apply(self, topic: str, plan: Plan, why: str | None = None) -> Salted:
        body = plan.model_copy(update={"why": why or plan.why})
        return await self.call(Salted, "POST", _path("topics", topic, "plan"), body=body)

    async def salted(self, topic: str) -> Salted:
        return await self.call(Salted, "GET", _path("topics", topic, "salted"))

    async def promote(self, topic: str, cell: str, promotion: Promotion | None = None) -> Salted:
        path = _path("topics", topic, "salted", cell)
        return await self.call(Salted, "PUT", path, body=promotion or Promotion())

    async def demote(self, topic: str, cell: str, why: str | None = None) -> Salted:
        return await self.call(Salted, "DELETE", _path("topics", topic, "salted", cell), {"why": why})

    async def undo(self, topic: str, undo: Undo | None = None) -> Salted:
        return await self.call(Salted, "POST", _path("topics", topic, "undo"), body=undo or Undo())

    async def changes(self, topic: str) -> Changes:
        return await self.call(Changes, "GET", _path("topics", topic, "changes"))

    async def adoption(self, topic: str) -> Adoption:
        return await self.call(Adoption, "GET", _path("topics", topic, "adoption"))

    async def validator(self) -> ValidatorState:
        """Return the validator's state. Raise NotFound if no validator is configured."""
        return await self.call(ValidatorState, "GET", "/validator")

    async def refresh_areas(self, force: bool = False) -> ValidatorState:
        return await self.call(ValidatorState, "POST", "/validator/areas", body=Refresh(force=force))

    async def dead_letter_topics(self) -> dlq.DeadLetterTopics:
        return await self.call(dlq.DeadLetterTopics, "GET", "/dlq")

    async def dead_letter_summary(self, topic: str) -> dlq.Summary:
        return await self.call(dlq.Summary, "GET", _path("dlq", topic, "summary"))

    async def dead_letters(self, topic: str, query: dlq.PageQuery | None = None) -> dlq.Page:
        values = query.model_dump(mode="json") if query else None
        return await self.call(dlq.Page, "GET", _path("dlq", topic, "records"), values)

    async def dead_letter(self, topic: str, partition: int, offset: dlq.Offset) -> dlq.LetterDetail:
        return await self.call(dlq.LetterDetail, "GET", _path("dlq", topic, "records", partition, offset))

    async def export_dead_letters(self, topic: str, query: dlq.PageQuery | None = None) -> dlq.ExportPage:
        values = query.model_dump(mode="json") if query else None
        return await self.call(dlq.ExportPage, "GET", _path("dlq", topic, "export"), values)

    async def export_dead_letter(self, topic: str, partition: int, offset: dlq.Offset) -> dlq.ExportedLetter:
        return await self.call(dlq.ExportedLetter, "GET", _path("dlq", topic, "export", partition, offset))

    async def replay(self, topic: str, request: dlq.ReplayRequest) -> dlq.Job:
        return await self.call(dlq.Job, "POST", _path("dlq", topic, "replays"), body=request)

    async def dismiss(self, topic: str, request: dlq.DismissRequest) -> dlq.Job:
        """Start a dismissal. `replay_job` and `cancel_replay` work on its job too."""
        return await self.call(dlq.Job, "POST", _path("dlq", topic, "dismissals"), body=request)

    async def replays(self, topic: str) -> dlq.Jobs:
        return await self.call(dlq.Jobs, "GET", _path("dlq", topic, "replays"))

    async def replay_job(self, topic: str, job: str) -> dlq.Job:
        return await self.call(dlq.Job, "GET", _path("dlq", topic, "replays", job))

    async def cancel_replay(self, topic: str, job: str) -> dlq.Job:
        return await self.call(dlq.Job, "DELETE", _path("dlq", topic, "replays", job))
