"""A refresh never moves the selection, or a dialog's target."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geowatch.tui.draw.rows import Column, Rows, lay_out
from tests.tui import incident
from tests.tui.driver import LARGE, open_dashboard
from tests.tui.fake_client import FakeClient

NAME, SIZE = Column("NAME", 4, lambda row: row[0]), Column("SIZE", 4, lambda row: row[1], right=True)
tables = st.dictionaries(st.sampled_from("abcdefgh"), st.none() | st.integers(0, 5)).map(
    lambda d: [*d.items()]
)


def rows_of(data):
    rows = Rows([NAME, SIZE], lambda row: row[0])
    rows.update(data)
    return rows


@given(
    tables.filter(bool), st.integers(0, 8), st.sampled_from([None, NAME, SIZE]), st.lists(tables, max_size=5)
)
def test_no_refresh_moves_the_selection(first, down, column, refreshes):
    rows = rows_of(first)
    rows.sort(column, descending=True)
    rows.move(down)
    chosen = rows.selected[0]
    for data in refreshes:
        rows.update(data)
        assert rows.selected[0] == chosen
        assert rows.current == next((row for row in data if row[0] == chosen), None)


def test_a_row_that_is_gone_leaves_when_the_cursor_does():
    rows = rows_of([("a", 1), ("b", 2), ("c", 3)])
    rows.move(1)
    rows.update([("a", 1), ("c", 3)])
    rows.move(1)
    assert (rows.shown, rows.current) == ([("a", 1), ("c", 3)], ("c", 3))


@pytest.mark.parametrize(("descending", "order"), [(True, "cab"), (False, "acb")])
def test_unknown_sorts_last_either_way(descending, order):
    rows = rows_of([("a", 0), ("b", None), ("c", 3)])
    rows.sort(SIZE, descending)
    assert "".join(name for name, _ in rows.shown) == order


def test_optional_columns_are_hidden_and_the_rest_share_the_width():
    columns = [Column("A", 5, str, grow=1), Column("B", 5, str, optional=2), Column("C", 5, str, optional=1)]
    assert [(column.title, width) for column, width in lay_out(columns, 14, 1)] == [("A", 8), ("C", 5)]


def selected_line(ui):
    return next(line for line in ui.text.splitlines() if "▌" in line)


async def test_a_new_worst_stream_is_pointed_out_and_not_jumped_to():
    client = FakeClient()
    async with open_dashboard(client, LARGE) as ui:
        await ui.press("enter", "j")
        await ui.wait_for("Top cells on partition 6")
        state = incident.state([900 if n == 9 else rate for n, rate in enumerate(incident.RATES)])
        stopped = incident.topic(
            "tolls", [5], [incident.group("audit", "stopped", "Nobody reads it.", [5], 0)]
        )
        client.answers["state"] = state.model_copy(update={"topics": [*state.topics, stopped]})
        await ui.refresh()
        await ui.wait_for("w selects the worst stream: tolls › audit (stopped)", "Top cells on partition 6")
        assert "dispatch" in selected_line(ui)
        await ui.press("w")
        await ui.wait_for("Nobody reads it.")


async def test_the_selection_is_not_kept_before_there_is_a_verdict():
    early = incident.topic("alpha", [5], [incident.group("first", "unknown", "Too early.", [5], 9)])
    state = incident.state()
    client = FakeClient(state=state.model_copy(update={"topics": [early]}))
    async with open_dashboard(client, ready="Too early.") as ui:
        client.answers["state"] = state.model_copy(update={"topics": [early, *state.topics]})
        await ui.refresh()
        await ui.wait_for("SKEWED spatial.validated › dispatch")


@pytest.mark.parametrize("touched", [False, True])
async def test_the_first_unhealthy_stream_is_selected_unless_a_key_was_pressed(touched):
    calm = incident.topic("alpha", [5], [incident.group("first", "healthy", "Keeping up.", [5], 9)])
    state = incident.state()
    client = FakeClient(state=state.model_copy(update={"topics": [calm]}))
    async with open_dashboard(client, ready="Keeping up.") as ui:
        await ui.press(*"h" * touched)
        client.answers["state"] = state.model_copy(update={"topics": [calm, *state.topics]})
        await ui.refresh()
        await ui.wait_for(
            "Streams · 4", "HEALTHY alpha" if touched else "SKEWED spatial.validated › dispatch"
        )


async def test_the_cell_salted_is_the_one_selected_whatever_the_ranking_does():
    client, cells = FakeClient(), incident.cells()
    async with open_dashboard(client) as ui:
        await ui.press("2")
        await ui.wait_for("Murray Hill")
        await ui.press("j", "j")
        client.answers["cells"] = cells.model_copy(update={"cells": cells.cells[::-1]})
        await ui.refresh()
        await ui.wait_until(lambda: "District 8" in ui.text and "Upper East Side" in selected_line(ui))
        await ui.press("p")
        await ui.wait_for("Salt Upper East Side", "Predicted")
        client.answers |= {"cells": cells.model_copy(update={"cells": cells.cells[5:]}), "preview": None}
        await ui.refresh()
        await ui.confirm()
        await ui.wait_for("Done")
        assert [list(proposal.promote) for _, proposal in client.calls_to("preview")] == [
            [cells.cells[2].cell]
        ]
        assert client.calls_to("apply") == [(incident.TOPIC, incident.plan(), None)]
        await ui.wait_until(lambda: "✕Upper East Side" in selected_line(ui))
        await ui.press("p")
        await ui.wait_for("Select a cell to salt.")
