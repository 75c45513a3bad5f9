"""Keeps the areas layer, and supervises the workers."""

from typing import TYPE_CHECKING

from exporter.service import Service

if TYPE_CHECKING:
    from geowatch.validation import Areas, Checker


class Validator(Service):
    """Exists also without a `[validator]` section. A reload reads the areas again."""

    areas: "Areas | None" = None
    """The layer in use, which also names places."""

    def checker(self) -> "Checker | None":
        """Today's rules and areas, for one thread's use; None without a `[validator]` section."""
        return None
