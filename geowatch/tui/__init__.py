"""The terminal dashboard. It gets all its data from the exporter's API, and never from the broker."""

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
    """Run the dashboard until the user quits."""
    # Imported objects live until exit. Scanning them for garbage slows the start and delays key presses.
    gc.disable()
    try:
        app = create_app(endpoint, read_only)
        gc.freeze()
        gc.set_threshold(50_000)  # a response of 5,000 cells would otherwise start a full collection
    finally:
        gc.enable()
    app.run()
    if app.return_code:
        raise GeowatchError(
            "The dashboard stopped on the error above. `geowatch status` shows the same data."
        )
