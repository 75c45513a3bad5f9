"""Defines the only errors that a broker raises."""

from typing import Self

from geowatch.errors import Unavailable


class BrokerError(Unavailable):
    """The broker did not do what was asked."""

    problem: str | None = None
    fix: str | None = None

    @classmethod
    def with_fix(cls, problem: str, fix: str, *, is_command: bool = False) -> Self:
        """Make an error that also has the two parts of its message as fields, for a diagnosis."""
        error = cls(f"{problem} Run: {fix}" if is_command else f"{problem} {fix}")
        error.problem, error.fix = problem, fix
        return error


class BrokerDown(BrokerError):
    """The broker cannot be reached, or did not answer in time. The next call connects again."""


class LoginFailed(BrokerDown):
    """Authentication or TLS failed."""


class Denied(BrokerError):
    """The user lacks a permission. The message says how to grant it."""


class Unsupported(BrokerError):
    """This broker does not support the call."""


class NoSuchTopic(BrokerError):
    """The topic or partition does not exist."""


class Refused(BrokerError):
    """The broker rejects these records. Sending them again will not help."""


class TooLarge(Refused):
    """A record is larger than its topic allows."""
