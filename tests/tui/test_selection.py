"""A refresh never moves the selection, or a dialog's target."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geowatch.tui.widgets.rows import Column, Rows, lay_out
from tests.tui import scenes
from tests.tui.driving import LARGE, seated
from tests.tui.staged import Staged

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


def test_optional_columns_give_way_and_the_rest_share_the_room():
    columns = [Column("A", 5, str, grow=1), Column("B", 5, str, optional=2), Column("C", 5, str, optional=1)]
    assert [(column.title, width) for column, width in lay_out(columns, 14, 1)] == [("A", 8), ("C", 5)]


def selected_line(seat):
    return next(line for line in seat.text.splitlines() if "▌" in line)


async def test_a_new_worst_stream_is_pointed_out_and_not_jumped_to():
    client = Staged()
    async with seated(client, LARGE) as seat:
        await seat.press("enter", "j")
        await seat.sees("Behind partition 6")
        state = scenes.state([900 if n == 9 else rate for n, rate in enumerate(scenes.RATES)])
        stopped = scenes.topic("tolls", [5], [scenes.group("audit", "stopped", "Nobody reads it.", [5], 0)])
        client.answers["state"] = state.model_copy(update={"topics": [*state.topics, stopped]})
        await seat.refresh()
        await seat.sees("w goes to the worst: tolls › audit (stopped)", "Behind partition 6")
        assert "dispatch" in selected_line(seat)
        await seat.press("w")
        await seat.sees("Nobody reads it.")


async def test_nothing_is_held_selected_before_there_is_a_verdict():
    early = scenes.topic("alpha", [5], [scenes.group("first", "unknown", "Too early.", [5], 9)])
    state = scenes.state()
    client = Staged(state=state.model_copy(update={"topics": [early]}))
    async with seated(client, ready="Too early.") as seat:
        client.answers["state"] = state.model_copy(update={"topics": [early, *state.topics]})
        await seat.refresh()
        await seat.sees("SKEWED spatial.validated › dispatch")


@pytest.mark.parametrize("touched", [False, True])
async def test_the_first_trouble_is_gone_to_unless_a_key_was_pressed(touched):
    calm = scenes.topic("alpha", [5], [scenes.group("first", "healthy", "Keeping up.", [5], 9)])
    state = scenes.state()
    client = Staged(state=state.model_copy(update={"topics": [calm]}))
    async with seated(client, ready="Keeping up.") as seat:
        await seat.press(*"h" * touched)
        client.answers["state"] = state.model_copy(update={"topics": [calm, *state.topics]})
        await seat.refresh()
        await seat.sees("Streams · 4", "HEALTHY alpha" if touched else "SKEWED spatial.validated › dispatch")


async def test_the_cell_promoted_is_the_one_selected_whatever_the_ranking_does():
    client, cells = Staged(), scenes.cells()
    async with seated(client) as seat:
        await seat.press("2")
        await seat.sees("Murray Hill")
        await seat.press("j", "j")
        client.answers["cells"] = cells.model_copy(update={"cells": cells.cells[::-1]})
        await seat.refresh()
        await seat.until(lambda: "District 8" in seat.text and "Upper East Side" in selected_line(seat))
        await seat.press("p")
        await seat.sees("Promote Upper East Side", "Predicted")
        client.answers |= {"cells": cells.model_copy(update={"cells": cells.cells[5:]}), "preview": None}
        await seat.refresh()
        await seat.confirm()
        await seat.sees("Done")
        assert [list(proposal.promote) for _, proposal in client.asked("preview")] == [[cells.cells[2].cell]]
        assert client.asked("apply") == [(scenes.TOPIC, scenes.plan(), None)]
        await seat.until(lambda: "✕Upper East Side" in selected_line(seat))
        await seat.press("p")
        await seat.sees("Select a cell to promote.")
