"""Previews a change to the salted set, and applies exactly the plan that it showed."""

from typing import ClassVar

from textual.binding import BindingType

from geowatch.api.plan import Plan
from geowatch.api.salting import Proposal, Salted, Undo
from geowatch.errors import Conflict
from geowatch.keys.salted import HandoverMode
from geowatch.text import counted
from geowatch.tui.dialogs.dialog import Dialog, reason_field, relabel
from geowatch.tui.draw.lines import Line, wrap
from geowatch.tui.draw.plan import draw_plan
from geowatch.tui.requests import BackgroundCall
from geowatch.tui.session import Session

OUTDATED = "Nothing was applied: the topic or its salted set changed after this preview was made."


class PreviewDialog(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [("o", "other_handover")]

    def __init__(
        self, session: Session, topic: str, title: str, verb: str, proposal: Proposal | None
    ) -> None:
        """Preview `proposal`, or the planner's own plan if it is None."""
        self.reason = reason_field()
        super().__init__(session, title, verb, self.reason)
        self.topic = topic
        self.plan: BackgroundCall[Plan] = BackgroundCall(session.requests)
        self.applied: BackgroundCall[Salted] = BackgroundCall(session.requests)
        self._verb = verb
        self._proposal = proposal
        self._handover: HandoverMode | None = None
        self._ask()

    def _ask(self) -> None:
        client, topic, handover = self.session.client, self.topic, self._handover
        self.applied.clear()
        if self._proposal is None:
            self.plan.start(lambda: client.plan(topic, None, handover))
        else:
            proposal = self._proposal.model_copy(update={"handover": handover})
            self.plan.start(lambda: client.preview(topic, proposal))

    def action_other_handover(self) -> None:
        """Preview again with the other handover, since the best salts for it may differ."""
        plan = self.plan.value
        if (
            self.alive
            and plan
            and len(plan.handovers) > 1
            and not (self.applied.pending or self.applied.value)
        ):
            self._handover = "immediate" if plan.handover == "ordered" else "ordered"
            self._ask()
            self.sync()

    @property
    def _failed(self) -> bool:
        return bool(self.plan.error or self.applied.error)

    def write(self, width: int) -> list[Line]:
        if isinstance(self.applied.error, Conflict):
            return [*wrap(OUTDATED, width, "bad bold"), [], *wrap(str(self.applied.error), width)]
        if error := self.plan.error or self.applied.error:
            return wrap(str(error), width, "bad")
        if self.plan.value is None:
            return wrap("Calculating the preview…", width, "muted")
        return draw_plan(self.plan.value, width, tall=self.body.tall)

    def disabled_reason(self) -> str | None:
        if self._failed:
            return self.session.refusal("read")
        if self.applied.pending:
            return "Waiting for the broker to confirm…"
        if (plan := self.plan.value) is None or self.applied.value:
            return ""
        return self.session.refusal("write") if plan.changes or plan.removals else "Nothing to change."

    def perform(self) -> None:
        if self._failed:
            self._ask()
        elif plan := self.plan.value:
            why = self.reason.value.strip() or None
            self.applied.start(lambda: self._apply(plan, why))

    async def _apply(self, plan: Plan, why: str | None) -> Salted:
        # Applied as a plan, an undo would be one more change, and the next undo would redo it.
        if self._proposal and self._proposal.undo:
            undo = Undo(base_version=plan.base_version, handover=plan.handover, why=why)
            return await self.session.client.undo(self.topic, undo)
        return await self.session.client.apply(self.topic, plan, why)

    def sync(self) -> None:
        if salted := self.applied.value:
            cells = counted(len(salted.entries), "salted cell")
            self.session.changed(f"Done: version {salted.version} has {cells}. Press 3 to see the effect.")
            self.action_close()
            return
        relabel(self.confirm, "Preview again" if self._failed else self._verb)
        super().sync()

    def action_close(self) -> None:
        # A change in flight cannot be cancelled, so stay open to show its result.
        if not self.applied.pending:
            self.plan.stop()
            super().action_close()
