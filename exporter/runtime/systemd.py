"""Implements systemd's notification protocol, `sd_notify`."""

import logging
import os
import socket
import time

log = logging.getLogger(__name__)


class Notifier:
    """Sends the daemon's state to systemd. It does nothing outside systemd."""

    def __init__(self) -> None:
        # Remove the variables, so that workers cannot notify systemd in the daemon's name.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        ours = os.environ.pop("WATCHDOG_PID", None) in (None, str(os.getpid()))
        self.watchdog_seconds = int(microseconds) / 1e6 if ours and microseconds.isdigit() else None

    def ready(self, status: str) -> None:
        self._send("READY=1", "STATUS=" + " ".join(status.split()))

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def alive(self) -> None:
        self._send("WATCHDOG=1")

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.sendto("\n".join(lines).encode(errors="replace"), self._address)
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)
