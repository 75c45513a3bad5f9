"""Finds the views that have a problem, so that their tabs can be marked while another view is shown."""

from typing import Any

from geowatch.analysis.overview import worst_level
from geowatch.api.salting import Adoption
from geowatch.api.state import Level, State
from geowatch.api.validator import ValidatorState
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session

_POLLS_BETWEEN_REQUESTS = 4


class Attention:
    """Gives each view's level. It also polls, slowly, the two things that the state does not cover."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._adoption = PolledResource[Adoption](session.requests, every=_POLLS_BETWEEN_REQUESTS)
        self._validator = PolledResource[ValidatorState](session.requests, every=_POLLS_BETWEEN_REQUESTS)
        self._streams_of: State | None = None
        self._streams: Level = "ok"
        self.resources: list[PolledResource[Any]] = [self._adoption, self._validator]

    def sync(self) -> None:
        session, state = self._session, self._session.state.value
        if session.topic is None:
            self._adoption.clear()
        else:
            self._adoption.follow(session.client.adoption, session.topic)
        if state is None or state.pipeline is None:
            self._validator.clear()
        else:
            self._validator.follow(session.client.validator)
        if state is not None and state is not self._streams_of:
            self._streams_of = state
            self._streams = worst_level(group.level for topic in state.topics for group in topic.groups)

    def levels(self) -> dict[str, Level]:
        """Return the levels by the title of the view."""
        pipeline = self._session.state.value.pipeline if self._session.state.value else None
        return {
            "Streams": self._streams,
            "Salted set": _salting_level(self._adoption.value),
            "Dead letters": pipeline.level if pipeline and pipeline.cause == "rejections" else "ok",
            "Validator": worst_level(
                [pipeline.level if pipeline else "ok", _validator_level(self._validator.value)]
            ),
        }


def _salting_level(adoption: Adoption | None) -> Level:
    if adoption is None:
        return "ok"
    stopped = adoption.auto is not None and adoption.auto.state == "stopped"
    return "warning" if stopped or adoption.state in ("none", "partial") else "ok"


def _validator_level(state: ValidatorState | None) -> Level:
    if state is None:
        return "ok"
    failing = any(worker.error for worker in state.workers) or (state.layer and state.layer.error)
    return "warning" if failing or (state.handover and state.handover.in_phase("abandoned")) else "ok"
