"""The Streams view shows each group's verdict, its partitions, and the cells on the selected partition."""

from collections.abc import Awaitable, Callable

from textual.app import ComposeResult
from textual.containers import Horizontal

from geowatch.api.cells import Cells
from geowatch.api.state import History, State
from geowatch.text import duration
from geowatch.tui.commands import Command, Pressed
from geowatch.tui.dialogs.dialog import TextDialog
from geowatch.tui.draw import cells, partitions, streams
from geowatch.tui.draw.history import draw_history, seconds_covered
from geowatch.tui.draw.lines import Line, centred_text, wrap
from geowatch.tui.draw.rows import Row, Rows
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.view import SaltingView, empty_text
from geowatch.tui.widgets.canvas import Banner, Canvas
from geowatch.tui.widgets.table import Table

CELLS_SHOWN = 30


class StreamsView(SaltingView):
    TITLE = "Streams"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.history = self.register(PolledResource[History](session.requests, every=2))
        self.cells = self.register(PolledResource[Cells](session.requests, every=2))
        self.verdict = Banner(session, self._draw_verdict, "verdict", spaced=True)
        self.streams = Table(session, streams.COLUMNS, lambda row: row.key, "streams")
        self.partitions = Table(session, partitions.COLUMNS, lambda row: row.number, "partitions")
        self.overview = Canvas(session, self._draw_overview, "overview", "panel chart")
        self.top_cells = Table(session, cells.BRIEF, lambda row: row.name, "top-cells")
        self.top_cells.heading_from = 4
        self.history_chart = Canvas(session, self._draw_history, "history", "panel chart")
        self.overview.inputs = lambda: (self._partitions,)
        self.history_chart.inputs = lambda: (self.history.value, self.history.error, self._stream)
        tables: list[Canvas] = [self.streams, self.partitions, self.top_cells]
        self.panes = [*tables, self.verdict, self.overview, self.history_chart]
        self.commands = [
            *self.plan_commands(),
            Command("enter", "Open", "Go to the partitions, then to a partition's cells", self._open),
            self.salt_command(self.top_cells),
            Command("w", "Worst", "Select the worst stream and its worst partition", self._worst),
            Command("h", "Chart", "Chart the selected partition, or the whole topic", self._switch_history),
            Command("i", "Notes", "Show the full verdict and the exporter's notes", self._notes, shown=False),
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
        yield Horizontal(self.top_cells, self.history_chart, id="causes")

    def load(self) -> None:
        self.select_stream()
        stream = self.streams.rows.selected
        if stream is not self._stream:
            # Until there are rates nothing can be ranked, so there is no selection to keep yet.
            ranked = self.partitions.rows.user_moved or any(p.state.rate for p in self._partitions)
            self._stream, self._partitions = stream, partitions.partitions_of(stream) if stream else []
            self.partitions.rows.update(self._partitions, stream and stream.key)
            if not ranked or self._should_jump(self.partitions.rows, lambda row: row.is_behind):
                self.partitions.rows.select_first()
        partition = self.partitions.rows.selected
        note = streams.footnote(self._all_notes(stream), self.app.size.width)
        self.streams.set_title(f"Streams · {self.streams.count}", note)
        self.streams.empty = empty_text(self.session.state, "The exporter watches no topic yet.")
        self.partitions.set_title(
            f"Partitions · {self.partitions.count}{partitions.legend(self._partitions)}",
            partitions.footnote(partition) if partition else "",
        )
        self.overview.set_title("All partitions")
        self._load_causes(self.session.topic, partition.number if partition else None)

    def select_stream(self) -> None:
        """Keep the session's topic and the selected stream the same, whichever of them changed."""
        rows, state = self.streams.rows, self.session.state.value
        if state is not None and state is not self._state:
            ranked = rows.user_moved or (
                rows.selected is not None and rows.selected.group.verdict != "unknown"
            )
            self._state = state
            rows.update(streams.worst_first(state))
            if not ranked or self._should_jump(rows, lambda stream: stream.unhealthy):
                rows.select_first()
        if self.session.topic != self._topic:
            rows.set_filter("")
            rows.select(lambda stream: stream.topic.topic == self.session.topic)
        self._topic = rows.selected.topic.topic if rows.selected else None
        self.session.choose(self._topic)

    def _should_jump(self, rows: Rows[Row], unhealthy: Callable[[Row], bool]) -> bool:
        """Whether to move the selection to an unhealthy row. It moves only before the first key or click."""
        if self.session.touched or rows.selected is None:
            return False
        return not unhealthy(rows.selected) and any(map(unhealthy, rows.all[:1]))

    def _load_causes(self, topic: str | None, partition: int | None) -> None:
        if topic is None:
            self.cells.clear()
            self.history.clear()
        else:
            self.cells.follow(self.client.cells, topic, CELLS_SHOWN, partition)
            self.history.follow(self.client.history, topic, partition if self._by_partition else None)
        found, history = self.cells.value, self.history.value
        self.top_cells.rows.update(cells.traffic_rows(found, partition), (topic, partition, not found))
        self.top_cells.empty = empty_text(self.cells, cells.nothing_seen(found)) if topic else ""
        where = "" if partition is None else f" partition {partition}"
        self.top_cells.set_title("Top cells" + (where and f" on{where}"), self.stale_note(self.cells))
        period = f"Last {duration(seconds_covered(history))}" if history and history.times else "Last hour"
        self.history_chart.set_title(
            period + (f" of{where}" if self._by_partition else ""), self.stale_note(self.history)
        )

    def _all_notes(self, stream: streams.StreamRow | None) -> list[str]:
        return [*(stream.topic.notes if stream else []), *(self._state.notes if self._state else [])]

    def _draw_verdict(self, width: int) -> list[Line]:
        rows = self.streams.rows
        if rows.gone and rows.selected:
            return wrap(f"{rows.selected.name} no longer exists. This is its last known data.", width, "warn")
        if rows.selected is None:
            return wrap(" ".join(self._all_notes(None)), width, "warn", max_lines=5)
        return streams.verdict(rows.selected, rows.all[0], width)

    def _draw_overview(self, width: int, height: int) -> list[Line]:
        return partitions.overview(self._partitions, width, height)

    def _draw_history(self, width: int, height: int) -> list[Line]:
        history = self.history.value
        if self._stream is None:
            return []
        if history is None or seconds_covered(history) <= 0:
            return centred_text(empty_text(self.history, "No data to chart yet."), width, height)
        return draw_history(history, self._stream.group.group, width, height)

    def _open(self) -> None:
        if self.table is self.streams:
            self.screen.set_focus(self.partitions)
        elif partition := self.partitions.rows.selected:
            self.session.partition = partition.number
            self.post_message(Pressed("2"))

    def _worst(self) -> None:
        for table in (self.streams, self.partitions):
            table.rows.set_filter("")
            table.rows.sort(None, descending=False)

    def _switch_history(self) -> None:
        self._by_partition = not self._by_partition

    def _notes(self) -> Awaitable[object]:
        stream = self.streams.rows.selected
        texts = [*([stream.group.summary] if stream else []), *self._all_notes(stream)]

        def write(width: int) -> list[Line]:
            return [line for text in texts for line in wrap(text, width, lead="• ")]

        return self.app.push_screen(TextDialog(self.session, stream.name if stream else "Notes", write))
