"""Secrets, read from their files at the moment of use."""

from pathlib import Path

from geowatch.brokers.errors import LoginFailed
from geowatch.errors import BadInput
from geowatch.settings import read_secret


class Secret(str):
    """Stays hidden from tracebacks that print local variables."""

    def __repr__(self) -> str:
        return "'***'"


def secret_in(path: Path) -> Secret:
    try:
        return Secret(read_secret(path))
    except BadInput as error:
        problem = str(error)
    # Raised out here, it keeps no link to a decoding error, which holds the file's bytes.
    raise LoginFailed(problem)
