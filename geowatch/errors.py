"""Errors with a message for the user: what happened, where, and what to do next."""


class GeowatchError(Exception):
    """The base class. It is shown as one line without a traceback, and its message contains no secret."""


class BadInput(GeowatchError):
    """A file, flag, setting or request cannot be used as given."""


class NotFound(GeowatchError):
    """The named item does not exist, or is not configured."""


class Conflict(GeowatchError):
    """The request conflicts with the current state, for example because that has changed."""


class Forbidden(GeowatchError):
    """The caller does not have the permission."""


class Unavailable(GeowatchError):
    """The operation is not possible now. A retry may succeed."""
