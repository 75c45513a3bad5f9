"""Streams: what is wrong, on which partition, and which place is behind it."""

from collections.abc import Awaitable, Callable

from textual.app import ComposeResult
from textual.containers import Horizontal

from geowatch.api.cells import Cells
from geowatch.api.state import History, State
from geowatch.text import duration
from geowatch.tui.commands import Command, Pressed
from geowatch.tui.dialogs.dialog import TextDialog
from geowatch.tui.draw import cells, partitions, streams
from geowatch.tui.draw.history import draw_history, span_of
from geowatch.tui.draw.lines import Line, notice, wrap
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.changing import Changing
from geowatch.tui.views.view import absence
from geowatch.tui.widgets.canvas import Banner, Canvas
from geowatch.tui.widgets.rows import Row, Rows
from geowatch.tui.widgets.table import Table

CELLS_SHOWN = 30


class StreamsView(Changing):
    TITLE = "Streams"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.history = self.feed(PolledResource[History](session.requests, every=2))
        self.cells = self.feed(PolledResource[Cells](session.requests, every=2))
        self.verdict = Banner(session, self._draw_verdict, "verdict", spaced=True)
        self.streams = Table(session, streams.COLUMNS, lambda row: row.key, "streams")
        self.partitions = Table(session, partitions.COLUMNS, lambda row: row.number, "partitions")
        self.overview = Canvas(session, self._draw_overview, "overview", "panel chart")
        self.behind = Table(session, cells.BRIEF, lambda row: row.name, "behind")
        self.behind.heading_from = 4
        self.past = Canvas(session, self._draw_history, "history", "panel chart")
        self.overview.inputs = lambda: (self._partitions,)
        self.past.inputs = lambda: (self.history.value, self.history.error, self._stream)
        self.panes = [self.streams, self.partitions, self.behind, self.verdict, self.overview, self.past]
        self.commands = [
            *self.plan_commands(),
            Command("enter", "Drill in", "To the partitions, and on to their cells", self._drill),
            Command("p", "Promote", "Salt the selected cell", self._promote, "write", shown=False),
            Command("w", "Worst", "Select the worst stream and its worst partition", self._worst),
            Command("h", "History", "Switch the history between topic and partition", self._switch_history),
            Command(
                "i", "Notes", "Read the whole verdict and the exporter's notes", self._notes, shown=False
            ),
        ]
        self._state: State | None = None
        self._stream: streams.StreamRow | None = None
        self._partitions: list[partitions.PartitionRow] = []
        self._topic: str | None = None
        self._by_partition = False

    def compose(self) -> ComposeResult:
        yield self.verdict
        yield self.streams
        yield Horizontal(self.partitions, self.overview, id="present")
        yield Horizontal(self.behind, self.past, id="causes")

    def load(self) -> None:
        self.select_stream()
        stream = self.streams.rows.selected
        if stream is not self._stream:
            # Until there are rates nothing can be ranked, so there is no selection to keep yet.
            ranked = self.partitions.rows.chosen or any(p.log.rate for p in self._partitions)
            self._stream, self._partitions = stream, partitions.partitions_of(stream) if stream else []
            self.partitions.rows.update(self._partitions, stream and stream.key)
            if not ranked or self._misses_trouble(self.partitions.rows, lambda one: one.late):
                self.partitions.rows.rewind()
        partition = self.partitions.rows.selected
        note = streams.footnote(self._all_notes(stream), self.app.size.width)
        self.streams.entitle(f"Streams · {self.streams.count}", note)
        self.streams.empty = absence(self.session.state, "The exporter watches no topic yet.")
        self.partitions.entitle(
            f"Partitions · {self.partitions.count}{partitions.legend(self._partitions)}",
            partitions.footnote(partition) if partition else "",
        )
        self.overview.entitle("All partitions")
        self._load_causes(self.session.topic, partition.number if partition else None)

    def select_stream(self) -> None:
        """Keeps the session's topic and the selected stream in step, whichever of them moved."""
        rows, state = self.streams.rows, self.session.state.value
        if state is not None and state is not self._state:
            ranked = rows.chosen or (rows.selected is not None and rows.selected.group.verdict != "unknown")
            self._state = state
            rows.update(streams.worst_first(state))
            if not ranked or self._misses_trouble(rows, lambda stream: stream.troubled):
                rows.rewind()
        if self.session.topic != self._topic:
            rows.narrow("")
            rows.select(lambda stream: stream.topic.topic == self.session.topic)
        self._topic = rows.selected.topic.topic if rows.selected else None
        self.session.choose(self._topic)

    def _misses_trouble(self, rows: Rows[Row], troubled: Callable[[Row], bool]) -> bool:
        """Until the first key or click the selection is nobody's, so it may go to what goes wrong."""
        if self.session.touched or rows.selected is None:
            return False
        return not troubled(rows.selected) and any(map(troubled, rows.all[:1]))

    def _load_causes(self, topic: str | None, partition: int | None) -> None:
        if topic is None:
            self.cells.clear()
            self.history.clear()
        else:
            self.cells.follow(self.client.cells, topic, CELLS_SHOWN, partition)
            self.history.follow(self.client.history, topic, partition if self._by_partition else None)
        found, history = self.cells.value, self.history.value
        self.behind.rows.update(
            cells.sources(found, partition) if found else [], (topic, partition, not found)
        )
        self.behind.empty = absence(self.cells, cells.nothing_seen(found)) if topic else ""
        where = "" if partition is None else f" partition {partition}"
        self.behind.entitle(f"Behind{where}" if where else "Cells", self.staleness(self.cells))
        period = f"Last {duration(span_of(history))}" if history and history.times else "History"
        self.past.entitle(
            period + (f" of{where}" if self._by_partition else ""), self.staleness(self.history)
        )

    def _all_notes(self, stream: streams.StreamRow | None) -> list[str]:
        return [*(stream.topic.notes if stream else []), *(self._state.notes if self._state else [])]

    def _draw_verdict(self, width: int) -> list[Line]:
        rows = self.streams.rows
        if rows.gone and rows.selected:
            return wrap(
                f"{rows.selected.name} is no longer there. These are its last figures.", width, "warn"
            )
        if rows.selected is None:
            return wrap(" ".join(self._all_notes(None)), width, "warn", most=5)
        return streams.verdict(rows.selected, rows.all[0], width)

    def _draw_overview(self, width: int, height: int) -> list[Line]:
        return partitions.overview(self._partitions, width, height)

    def _draw_history(self, width: int, height: int) -> list[Line]:
        history = self.history.value
        if self._stream is None:
            return []
        if history is None or span_of(history) <= 0:
            return notice(absence(self.history, "No history yet."), width, height)
        return draw_history(history, self._stream.group.group, width, height)

    def _drill(self) -> None:
        if self.table is self.streams:
            self.screen.set_focus(self.partitions)
        elif partition := self.partitions.rows.selected:
            self.session.partition = partition.number
            self.post_message(Pressed("2"))

    def _promote(self) -> Awaitable[object] | None:
        return self.promote(self.behind.rows.current)

    def _worst(self) -> None:
        for table in (self.streams, self.partitions):
            table.rows.narrow("")
            table.rows.sort(None, descending=False)

    def _switch_history(self) -> None:
        self._by_partition = not self._by_partition

    def _notes(self) -> Awaitable[object]:
        stream = self.streams.rows.selected
        texts = [*([stream.group.summary] if stream else []), *self._all_notes(stream)]

        def write(width: int) -> list[Line]:
            return [line for text in texts for line in wrap(text, width, lead="• ")]

        return self.app.push_screen(TextDialog(self.session, stream.name if stream else "Notes", write))
