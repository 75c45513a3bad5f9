"""Opens the history's SQLite file, and runs all work on it in one thread.

No fault of the file or the disk leaves this module as anything but `Unavailable`.
"""

import asyncio
import logging
import sqlite3
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec
from pydantic import ValidationError

from geowatch.errors import Unavailable

log = logging.getLogger(__name__)

FORMAT = 1
APPLICATION_ID = 0x67656F77
SCHEMA = f"""
BEGIN;
CREATE TABLE incidents (
    id INTEGER PRIMARY KEY AUTOINCREMENT, topic TEXT, consumer_group TEXT, verdict TEXT, cause TEXT,
    summary TEXT, started REAL, ended REAL, peak_lag INTEGER, peak_lag_seconds REAL
);
CREATE INDEX incidents_by_end ON incidents (ended);
CREATE TABLE events (
    at REAL, topic TEXT, consumer_group TEXT, kind TEXT, text TEXT, who TEXT, why TEXT, results TEXT,
    identity TEXT UNIQUE
);
CREATE INDEX events_by_topic ON events (topic, consumer_group, at);
CREATE TABLE points (
    topic TEXT, at REAL, expires REAL, rate REAL, skew_cv REAL, rates BLOB, lags BLOB
);
CREATE INDEX points_by_topic ON points (topic, at);
CREATE INDEX points_by_expiry ON points (expires);
CREATE TABLE maps (incident INTEGER, moment TEXT, at REAL, content BLOB, PRIMARY KEY (incident, moment));
CREATE TABLE cell_hours (topic TEXT, hour INTEGER, samples INTEGER, rates BLOB, PRIMARY KEY (topic, hour));
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_DAMAGED = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
_UNREADABLE_ROW = (ValidationError, msgspec.DecodeError, zlib.error)
"""SQLite does not notice damage inside a value."""

Result = TypeVar("Result")


class Database:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.problem: str | None = None
        """Why the last write failed, or why the file is not used."""
        self.notice: str | None = None
        """What happened to a damaged file."""
        self._connection: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "history")

    async def read(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transaction, work)

    async def write(self, work: Callable[[sqlite3.Connection], None]) -> bool:
        """Run `work` in one transaction, and return whether it was stored."""
        try:
            await self.read(work)
        except Unavailable as error:
            self.problem = str(error)
            log.error("history is not recorded", extra={"error": self.problem})
            return False
        self.problem = None
        return True

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    def _transaction(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        try:
            connection = self._connection or self._connect()
            with connection:
                return work(connection)
        except _UNREADABLE_ROW as error:
            if isinstance(error, ValidationError) and error.errors()[0]["type"] != "json_invalid":
                raise
            self._set_aside()
            raise Unavailable(f"The history in {self.path or 'memory'} has a damaged row.") from None
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED:
                self._set_aside()
            raise Unavailable(f"The history in {self.path or 'memory'} cannot be used: {error}.") from None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path or ":memory:", timeout=2)
        try:
            if not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
                connection.executescript(SCHEMA)
            if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise Unavailable(
                    f"{self.path} is another program's database: set history.path to a new file."
                )
            if (found := connection.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
                raise Unavailable(
                    f"{self.path} has format {found}, and this release reads format {FORMAT}: "
                    "upgrade geowatch, or set history.path to a new file."
                )
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 8388608"
            )
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _set_aside(self) -> None:
        """Keep a damaged file under another name, so that the next write starts a new one."""
        self._disconnect()
        if self.path is None:
            return
        try:
            for suffix in ("", "-wal", "-shm"):
                if (file := Path(f"{self.path}{suffix}")).exists():
                    file.replace(f"{self.path}.damaged{suffix}")
        except OSError:
            return
        self.notice = f"The history was damaged, so it started again. The old file is {self.path}.damaged."
