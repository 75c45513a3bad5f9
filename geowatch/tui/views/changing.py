"""The commands that change a salted set. Each opens a preview of a target that is fixed there and then."""

from collections.abc import Awaitable

from geowatch.api.salting import Promotion, Proposal
from geowatch.tui.commands import Command
from geowatch.tui.dialogs.preview import Preview
from geowatch.tui.draw.cells import TrafficRow
from geowatch.tui.views.view import View


class Changing(View):
    def plan_commands(self, *, shown: bool = True) -> list[Command]:
        return [
            Command(
                "a",
                "Apply plan",
                "Preview the plan that evens the topic, to apply",
                self._plan,
                "write",
                shown,
            ),
            Command(
                "v", "View plan", "The same preview, also when read-only", self._plan, "read", shown=False
            ),
        ]

    def _plan(self) -> Awaitable[object] | None:
        return self._preview("Apply plan", "Plan", None)

    def promote(self, source: TrafficRow | None) -> Awaitable[object] | None:
        if source is None or source.cell is None:
            self.session.say("Select a cell to promote.", "warn")
            return None
        proposal = Proposal(promote={source.name: Promotion()})
        return self._preview("Promote", f"Promote {source.place} ({source.name})", proposal)

    def demote(self, cell: str | None, place: str | None) -> Awaitable[object] | None:
        if cell is None:
            self.session.say("Select a salted cell to demote.", "warn")
            return None
        return self._preview("Demote", f"Demote {place or 'cell'} ({cell})", Proposal(demote=[cell]))

    def undo(self) -> Awaitable[object] | None:
        return self._preview("Undo", "Undo the last change", Proposal(undo=True))

    def _preview(self, verb: str, title: str, proposal: Proposal | None) -> Awaitable[object] | None:
        if (topic := self.session.topic) is None:
            self.session.say("There is no topic to change.", "warn")
            return None
        return self.app.push_screen(Preview(self.session, topic, f"{title} · {topic}", verb, proposal))
