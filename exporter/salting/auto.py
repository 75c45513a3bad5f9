"""Runs `auto_salt`: gives the policy each new sample, makes its changes, and records its decisions."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.monitor.snapshot import WatchedTopic
from exporter.salting import history
from exporter.salting.editor import Edit, Editor
from exporter.salting.journal import Journal
from exporter.salting.plans import Plans, objection
from exporter.salting.store import Store
from exporter.sampling.cells import TrafficView
from exporter.validator.handover.policy import HandoverPolicy
from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.planning.auto import AUTHOR, Decision, Memory, PastChange, Situation, decide
from geowatch.api.salting import AutoDecision, AutoSalt, AutoSwitch
from geowatch.errors import BadInput, Conflict
from geowatch.keys.salted import MAX_NOTE, SaltedSet
from geowatch.text import printable

logger = logging.getLogger(__name__)

STATES = ("on", "dry_run", "off", "stopped")
_ACTIONS = ("apply", "remove", "hold", "stop")
_DRY_RUN_DECISIONS = 200


@dataclass
class _TopicMemory:
    epoch: int
    policy: Memory = field(default_factory=Memory)
    traffic: Attribution | None = None
    """The sample of the last decision. The same sample is not judged twice."""
    past: tuple[SaltedSet | None, list[PastChange]] = (None, [])
    """The recent changes, and the set at which they were listed."""
    dry_run: deque[AutoDecision] = field(default_factory=lambda: deque(maxlen=_DRY_RUN_DECISIONS))
    """A dry run writes nothing to the broker, so its decisions stay here, newest first."""
    counts: Counter[str] = field(default_factory=Counter)


class AutoSalting:
    def __init__(self, store: Store, plans: Plans, editor: Editor) -> None:
        self._store, self._plans, self._editor = store, plans, editor
        self._journal = Journal(store)
        self._topics: dict[str, _TopicMemory] = {}

    def keep_only(self, topics: Collection[str]) -> None:
        self._topics = {topic: memory for topic, memory in self._topics.items() if topic in topics}

    def status(self, watched: WatchedTopic) -> AutoSalt | None:
        if not watched.stream.auto_salt:
            return None
        switch = self._journal.switch(watched.topic.name)
        if switch and switch.action == "stop":
            return AutoSalt(state="stopped", summary=f"auto_salt has stopped. {switch.why}")
        if switch and switch.action == "off":
            return AutoSalt(state="off", summary=f"auto_salt was switched off by {switch.who}.")
        if watched.stream.auto_salt == "dry_run":
            return AutoSalt(state="dry_run", summary="auto_salt only explains what it would do (dry run).")
        return AutoSalt(state="on", summary="auto_salt applies a plan when a group nears its capacity.")

    def decisions(self, topic: str) -> list[AutoDecision]:
        dry_run = self._topics[topic].dry_run if topic in self._topics else ()
        decisions = [*self._journal.decisions(topic), *dry_run]
        return sorted(decisions, key=lambda decision: decision.when, reverse=True)

    async def switch(self, watched: WatchedTopic, switch: AutoSwitch, who: str) -> AutoSalt:
        """Switch it off or on for all exporters. Switching it on also ends a stop."""
        topic = watched.topic.name
        if self.status(watched) is None:
            raise BadInput(f"auto_salt is not set for {topic}: set it in the stream's config, and reload.")
        action = "on" if switch.enabled else "off"
        decision = AutoDecision(
            when=datetime.now(UTC),
            version=(await self._store.base(topic)).version,
            action=action,
            reason="person",
            who=who,
            why=switch.why or f"Switched {action}.",
        )
        await self._journal.add(topic, decision)
        status = self.status(watched)
        assert status is not None
        return status

    async def step(self, view: TrafficView, current: SaltedSet) -> None:
        """Make the next decision for a topic, if there is a new sample."""
        watched, topic = view.watched, current.topic
        if topic not in self._topics or self._topics[topic].epoch != watched.epoch:
            self._topics[topic] = _TopicMemory(watched.epoch)
        memory = self._topics[topic]
        if not self._is_active(watched):
            memory.policy = Memory()
            return
        if view.traffic is memory.traffic:
            return
        memory.traffic = view.traffic
        decision, remembered = await self._decide(view, current, memory)
        if decision is not None:
            try:
                await self._carry_out(decision, view, current, memory)
            except Conflict:
                # Another exporter or a person came first. The next decision starts from their version.
                return
        memory.policy = remembered

    def metrics(self, topics: Mapping[str, WatchedTopic]) -> Iterator[Metric]:
        states = GaugeMetricFamily(
            "spatial_auto_salt",
            "1 for the state of auto_salt: on, dry_run, off (by a person) or stopped (a result missed its "
            "prediction).",
            labels=["topic", "state"],
        )
        decisions = CounterMetricFamily(
            "spatial_auto_salt_decisions",
            "Decisions of auto_salt that this exporter recorded: apply, remove, hold or stop.",
            labels=["topic", "action"],
        )
        for topic, memory in self._topics.items():
            if topic in topics and (status := self.status(topics[topic])):
                for state in STATES:
                    states.add_metric([topic, state], state == status.state)
                for action in _ACTIONS:
                    decisions.add_metric([topic, action], memory.counts[action])
        yield from (states, decisions)

    def _is_active(self, watched: WatchedTopic) -> bool:
        status = self.status(watched)
        return status is not None and status.state in ("on", "dry_run")

    async def _decide(
        self, view: TrafficView, current: SaltedSet, memory: _TopicMemory
    ) -> tuple[Decision | None, Memory]:
        topic, config = current.topic, self._plans.config
        obstacle = objection(view.watched.topic, view.watched.limits) or self._store.problem(topic)
        if obstacle := obstacle or self._plans.why_not_automatic(current):
            return Decision("hold", "cannot_salt", obstacle), Memory()
        if memory.past[0] is not current:
            versions = self._store.log.sets.history(topic)
            memory.past = current, await asyncio.to_thread(history.past_changes, versions)
        switch = self._journal.switch(topic)
        situation = Situation(
            view.traffic,
            current,
            self._plans.constraints(view),
            memory.past[1],
            validator_late=self._plans.is_validator_late(topic),
            stuck_groups=self._plans.stuck_groups(view.watched),
            handover_pending=self._plans.is_handing_over(current),
            handover_timeout=HandoverPolicy.of(config).timeout,
            accepted_version=switch.version if switch else 0,
        )
        return await asyncio.to_thread(decide, situation, memory.policy, config.planner)

    async def _carry_out(
        self, decision: Decision, view: TrafficView, current: SaltedSet, memory: _TopicMemory
    ) -> None:
        topic, dry_run = current.topic, view.watched.stream.auto_salt == "dry_run"
        record = AutoDecision(
            when=datetime.now(UTC),
            version=current.version,
            action=decision.action,
            reason=decision.reason,
            who=AUTHOR,
            why=printable(decision.why, MAX_NOTE),
            dry_run=dry_run,
        )
        if (dry_run or decision.result is None) and self._repeats(topic, record):
            return
        if dry_run:
            memory.dry_run.appendleft(record)
        else:
            await self._store.base(topic, current.version)
            if not self._is_active(view.watched):
                return
            if decision.result is None:
                await self._journal.add(topic, record)
            else:
                edit = Edit.of(decision.result, view, self._plans.handover_mode(topic))
                await self._editor.commit(topic, current.version, edit, AUTHOR, record.why)
        memory.counts[decision.action] += 1
        fields = {"topic": topic, **record.model_dump(include={"action", "why", "dry_run"})}
        logger.log(logging.ERROR if decision.action == "stop" else logging.INFO, "auto_salt", extra=fields)

    def _repeats(self, topic: str, record: AutoDecision) -> bool:
        """Whether any exporter has recorded the same decision within `auto_rest`."""
        same = {"version", "action", "reason", "dry_run"}
        return any(
            (record.when - earlier.when).total_seconds() < self._plans.config.planner.auto_rest
            and all(getattr(earlier, name) == getattr(record, name) for name in same)
            for earlier in self.decisions(topic)
        )
