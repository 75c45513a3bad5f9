"""The API's routes for plans and the salted set."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from exporter.http.route import ApiRequest, Empty, RawResponse, Route
from exporter.monitor.service import Monitor
from exporter.salting import history, locate
from exporter.salting.editor import Editor
from exporter.salting.previews import Previews
from exporter.salting.store import Store
from exporter.sampling.service import Sampling
from geowatch.api.model import Reason, Request
from geowatch.api.plan import Plan
from geowatch.api.salting import Adoption, Changes, Location, Promotion, Proposal, Salted, Spot, Undo
from geowatch.keys.salted import Require, SaltedSet

_TOPIC = "/topics/{topic}"
_CELL = _TOPIC + "/salted/{cell}"


class PlanQuery(Request):
    require: Require | None = None


class Why(Request):
    why: Reason | None = None


@dataclass(frozen=True)
class Routes:
    monitor: Monitor
    traffic: Sampling
    store: Store
    previews: Previews
    editor: Editor
    report: Callable[[SaltedSet], Awaitable[Adoption]]

    def all(self) -> list[Route]:
        def read(name: str, summary: str, handler: Any, reply: Any, **more: Any) -> Route:
            return Route("GET", f"{_TOPIC}/{name}", summary, handler, reply, **more)

        def write(method: Any, path: str, summary: str, handler: Any, **more: Any) -> Route:
            return Route(method, path, summary, handler, Salted, scope="write", **more)

        return [
            read("salted", "The salted set, with an ETag", self._salted, Salted),
            read("changes", "Who changed the salted set, when and why", self._changes, Changes, costly=True),
            read("adoption", "Whether producers follow the salted set", self._adoption, Adoption),
            read("locate", "A point's cell, key, partition and lag", self._locate, Location, query=Spot),
            read(
                "plan", "The changes that would even it out", self._plan, Plan, query=PlanQuery, costly=True
            ),
            Route(
                "POST",
                f"{_TOPIC}/preview",
                "Predict changes",
                self._preview,
                Plan,
                body=Proposal,
                costly=True,
            ),
            write("POST", f"{_TOPIC}/plan", "Apply a plan, unless it is stale", self._apply, body=Plan),
            write("PUT", _CELL, "Salt a cell", self._promote, body=Promotion),
            write("DELETE", _CELL, "Give a cell its bare key again", self._demote, query=Why),
            write("POST", f"{_TOPIC}/undo", "Take back the last change", self._undo, body=Undo),
        ]

    def _topic(self, call: ApiRequest[Any, Any]) -> str:
        """Raises unless the topic is watched."""
        return self.monitor.watched(call.path["topic"]).topic.name

    async def _current(self, call: ApiRequest[Any, Any]) -> SaltedSet:
        return await self.store.current(self._topic(call))

    async def _salted(self, call: ApiRequest[Empty, Empty]) -> RawResponse:
        return _answer(await self._current(call))

    async def _changes(self, call: ApiRequest[Empty, Empty]) -> Changes:
        topic = (await self._current(call)).topic
        versions = self.store.log.ledger.history(topic)
        return Changes(topic=topic, changes=await asyncio.to_thread(history.changes, versions))

    async def _adoption(self, call: ApiRequest[Empty, Empty]) -> Adoption:
        return await self.report(await self._current(call))

    async def _locate(self, call: ApiRequest[Spot, Empty]) -> Location:
        topic, spot = self._topic(call), call.query
        sets = [await self.store.current(one) for one in locate.keying_topics(topic, self.previews.validator)]
        sampled = await self.traffic.cells(topic, 1)
        cell = locate.cell_at(spot, sampled)
        keys = locate.keys_at(spot, cell, sets, lambda cell: self.traffic.bare_key(topic, cell))
        destinations = locate.destinations(keys, sampled, self.monitor.watched(topic))
        place = await asyncio.to_thread(self.traffic.place, spot.lat, spot.lon)
        return Location(topic=topic, cell=cell, place=place, destinations=destinations)

    async def _plan(self, call: ApiRequest[PlanQuery, Empty]) -> Plan:
        current = await self._current(call)
        return await self.previews.explained(current, await self.previews.best(current, call.query.require))

    async def _preview(self, call: ApiRequest[Empty, Proposal]) -> Plan:
        current = await self._current(call)
        return await self.previews.explained(current, await self.previews.proposed(current, call.body))

    async def _apply(self, call: ApiRequest[Empty, Plan]) -> RawResponse:
        return _answer(await self.editor.apply(self._topic(call), call.body, call.caller.name))

    async def _promote(self, call: ApiRequest[Empty, Promotion]) -> RawResponse:
        proposal = Proposal(promote={call.path["cell"]: call.body})
        return _answer(await self.editor.change(self._topic(call), proposal, call.caller.name, call.body.why))

    async def _demote(self, call: ApiRequest[Why, Empty]) -> RawResponse:
        proposal = Proposal(demote=[call.path["cell"]])
        return _answer(
            await self.editor.change(self._topic(call), proposal, call.caller.name, call.query.why)
        )

    async def _undo(self, call: ApiRequest[Empty, Undo]) -> RawResponse:
        return _answer(await self.editor.undo(self._topic(call), call.body, call.caller.name))


def _answer(salted: SaltedSet) -> RawResponse:
    """The ETag covers the time too, since a recreated topic can use a version's number again."""
    body = Salted(topic=salted.topic, version=salted.version, entries=list(salted.entries), when=salted.when)
    stamp = hashlib.sha256(str(salted.when).encode()).hexdigest()[:12]
    return RawResponse(body, etag=f"{salted.version}-{stamp}")
