"""Errors whose message is written for the user: what happened, where, and what to do next."""


class GeowatchError(Exception):
    """Shown as one line, never as a traceback. The message holds no secret."""


class BadInput(GeowatchError):
    """A file, flag, setting or request cannot be used as given."""


class NotFound(GeowatchError):
    """The named thing does not exist, or is not configured."""


class Conflict(GeowatchError):
    """The request was made for a state that no longer holds."""


class Forbidden(GeowatchError):
    """The caller lacks a right."""


class Unavailable(GeowatchError):
    """It cannot be done now; a later try may work."""
