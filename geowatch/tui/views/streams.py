"""The Streams view shows each group's verdict, its partitions, and the cells on the selected partition."""

from collections.abc import Awaitable, Callable
from functools import partial

from textual.app import ComposeResult
from textual.containers import Horizontal

from geowatch.api.cells import Cells
from geowatch.api.state import History, Pipeline, State
from geowatch.text import duration
from geowatch.tui.commands import Command, Pressed
from geowatch.tui.dialogs.dialog import TextDialog
from geowatch.tui.draw import cells, partitions, streams
from geowatch.tui.draw.history import draw_history, seconds_covered
from geowatch.tui.draw.lines import Line, centred_text, wrap
from geowatch.tui.draw.rows import Row, Rows
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.units import BYTES, RECORDS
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
        self.partitions = Table(
            session, partitions.COLUMNS[session.unit], lambda row: row.number, "partitions"
        )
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
            Command("i", "Evidence", "Show the verdict's cause and evidence, and all notes", self._explain),
            Command("enter", "Open", "Go to the partitions, then to a partition's cells", self._open),
            self.salt_command(self.top_cells),
            Command("w", "Worst", "Select the worst stream and its worst partition", self._worst),
            self.unit_command(),
            Command("h", "Chart", "Chart the selected partition, or the whole topic", self._switch_history),
        ]
        self._state: State | None = None
        self._stream: streams.StreamRow | None = None
        self._partitions: list[partitions.PartitionRow] = []
        self._topic: str | None = None
        self._followed: tuple[str, str] | None = None
        self._unit = session.unit
        self._by_partition = False

    def compose(self) -> ComposeResult:
        yield self.verdict
        yield self.streams
        yield Horizontal(self.partitions, self.overview, id="present")
        yield Horizontal(self.top_cells, self.history_chart, id="causes")

    def load(self) -> None:
        self.select_stream()
        stream = self.streams.rows.selected
        if stream is not self._stream or self.session.unit is not self._unit:
            self._load_partitions(stream)
        partition = self.partitions.rows.selected
        note = streams.footnote(self._all_notes(stream), self.app.size.width)
        self.streams.set_title(f"Streams · {self.streams.count}", note)
        self.streams.empty = empty_text(self.session.state, "The exporter watches no topic yet.")
        self.partitions.set_title(
            f"Partitions · {self.partitions.count}{partitions.legend(self._partitions)}",
            partitions.footnote(partition) if partition else "",
        )
        self.partitions.empty = self._why_no_partitions(stream)
        self.overview.set_title("All partitions")
        self._load_causes(self.session.topic, partition.number if partition else None)

    def _load_partitions(self, stream: streams.StreamRow | None) -> None:
        rows = self.partitions.rows
        # Until there are rates nothing can be ranked, so there is no selection to keep yet.
        ranked = rows.user_moved or any(p.state.rate for p in self._partitions)
        self._stream, self._unit = stream, self.session.unit
        known = stream is not None and not stream.group.partitions_omitted
        self._partitions = partitions.partitions_of(stream, self._unit) if stream and known else []
        rows.set_columns(partitions.COLUMNS[self._unit])
        rows.update(self._partitions, stream and (stream.key, known))
        if not ranked or self._should_jump(rows, lambda row: row.is_behind):
            rows.select_first()

    def _why_no_partitions(self, stream: streams.StreamRow | None) -> str:
        if stream is None or not stream.group.partitions_omitted or self.streams.rows.gone:
            return ""
        return "Press ctrl+r to load the partitions." if self.session.requests.refresh_off else "Loading…"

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
        if rows.selected is not None:
            self._follow_group(rows.selected)

    def _follow_group(self, stream: streams.StreamRow) -> None:
        """Fetch the selected group's partitions if the state lacks them, and show the unit of its cause."""
        session, group = self.session, stream.group
        session.group = group.group or None
        is_new = stream.key != self._followed
        if is_new and group.partitions_omitted and not session.requests.refresh_off:
            session.state.poll_soon()
        self._followed = stream.key
        if not session.unit_chosen:
            session.unit = BYTES if group.cause == "bytes" else RECORDS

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
            self.cells.follow(self.session.read_cells, topic, CELLS_SHOWN, partition, self._unit)
            self.history.follow(self.client.history, topic, partition if self._by_partition else None)
        found, history = self.cells.value, self.history.value
        self.top_cells.rows.update(cells.traffic_rows(found, partition), (topic, partition, not found))
        self.top_cells.empty = empty_text(self.cells, cells.nothing_seen(found)) if topic else ""
        where = "" if partition is None else f" partition {partition}"
        title = "Top cells" + (where and f" on{where}") + " by bytes" * (self._unit is BYTES)
        self.top_cells.set_title(title, self.stale_note(self.cells))
        period = f"Last {duration(seconds_covered(history))}" if history and history.times else "Last hour"
        self.history_chart.set_title(
            period + (f" of{where}" if self._by_partition else ""), self.stale_note(self.history)
        )

    def _all_notes(self, stream: streams.StreamRow | None) -> list[str]:
        return [*(stream.topic.notes if stream else []), *(self._state.notes if self._state else [])]

    @property
    def _pipeline(self) -> Pipeline | None:
        return self._state.pipeline if self._state else None

    def _draw_verdict(self, width: int) -> list[Line]:
        """Draw the validator's problem, if it has one, above the verdict of the selected stream."""
        rows, tall = self.streams.rows, self.verdict.tall
        lines = streams.pipeline_problem(self._pipeline, width, 4 if tall else 2)
        if lines and tall:
            lines.append([])
        if (stream := rows.selected) is None:
            return lines + wrap(" ".join(self._all_notes(None)), width, "warn", max_lines=5)
        if rows.gone:
            return lines + wrap(
                f"{stream.name} no longer exists. This is its last known data.", width, "warn"
            )
        lines += streams.verdict(stream, self.session.unit, width, 2 if lines and not tall else 4)
        if tall:
            lines += streams.brief_evidence(stream, width)
        return lines + streams.pointer_to_worst(stream, rows.all[0])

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

    def _explain(self) -> Awaitable[object]:
        stream = self.streams.rows.selected
        write = partial(streams.explanation, stream, self._pipeline, self._all_notes(stream))
        return self.app.push_screen(TextDialog(self.session, stream.name if stream else "Notes", write))
