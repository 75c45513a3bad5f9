"""The dashboard. It speaks only to the state API."""

import gc
from typing import TYPE_CHECKING

from geowatch.api.endpoint import Endpoint
from geowatch.errors import GeowatchError

if TYPE_CHECKING:
    from geowatch.tui.app import Dashboard


def create_app(endpoint: Endpoint, read_only: bool = False) -> "Dashboard":
    from geowatch.api.client import Client
    from geowatch.tui.app import Dashboard
    from geowatch.tui.session import Session

    return Dashboard(Session(Client(endpoint), read_only=read_only))


def run(endpoint: Endpoint, read_only: bool = False) -> None:
    """Take over the terminal until the user leaves."""
    # Imports make no garbage. Collecting among them slows the start, and later holds up key presses.
    gc.disable()
    try:
        app = create_app(endpoint, read_only)
        gc.freeze()
        gc.set_threshold(50_000)  # an answer of 5,000 cells would otherwise set off a full collection
    finally:
        gc.enable()
    app.run()
    if app.return_code:
        raise GeowatchError(
            "The dashboard stopped on the error above. `geowatch status` shows the same data."
        )
