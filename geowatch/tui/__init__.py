"""The dashboard. It speaks only to the state API."""

import gc

from geowatch.api.client import Client
from geowatch.api.endpoint import Endpoint
from geowatch.errors import GeowatchError
from geowatch.tui.app import Dashboard
from geowatch.tui.session import Session

__all__ = ["Dashboard", "create_app", "run"]


def create_app(endpoint: Endpoint, read_only: bool = False) -> Dashboard:
    return Dashboard(Session(Client(endpoint), read_only=read_only))


def run(endpoint: Endpoint, read_only: bool = False) -> None:
    """Take over the terminal until the user leaves."""
    app = create_app(endpoint, read_only)
    # Otherwise each full collection walks every imported module, and a key press waits for it.
    gc.freeze()
    app.run()
    if app.return_code:
        raise GeowatchError(
            "The dashboard stopped on the error above. `geowatch status` shows the same data."
        )
