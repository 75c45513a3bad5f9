"""Runs a librdkafka client from asyncio, with the login of the `[kafka]` section."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException, ThrottleEvent

from geowatch.brokers.errors import BrokerDown, BrokerError, LoginFailed
from geowatch.brokers.kafka.auth.login import librdkafka_login
from geowatch.brokers.kafka.errors import Operation, login_refused, translate
from geowatch.config.kafka import KafkaSettings
from geowatch.text import printable

log = logging.getLogger(__name__)

CLOSE_SECONDS = 3
NOTICE_SECONDS = 30
"""How long a quota is still named after its last delay."""

Result = TypeVar("Result")


class QuotaDelays:
    """Records the delays that brokers impose for a quota. A deadline must not count them as silence."""

    def __init__(self, quota: str) -> None:
        self._quota = quota
        self._until = -float(NOTICE_SECONDS)
        self.seconds = 0.0

    def add(self, event: ThrottleEvent) -> None:
        if event.throttle_time > 0:
            self.seconds += max(0, event.throttle_time - self.remaining)
            self._until = max(self._until, time.monotonic() + event.throttle_time)

    @property
    def remaining(self) -> float:
        return max(0, self._until - time.monotonic())

    @property
    def notice(self) -> str | None:
        if time.monotonic() >= self._until + NOTICE_SECONDS:
            return None
        return f"Kafka slows this client for a quota: raise its {self._quota} or request_percentage."


class NativeClient:
    """One librdkafka client, and the thread that makes its blocking calls in order.

    Some of those calls have no timeout. The thread is a daemon, so a frozen broker cannot delay an exit.
    """

    native: Any = None

    def __init__(self, settings: KafkaSettings, throttle: QuotaDelays) -> None:
        self._settings, self._throttle = settings, throttle
        self.login_error: LoginFailed | None = None
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._last_call: Future[Any] | None = None
        threading.Thread(target=self._serve, name="librdkafka", daemon=True).start()

    async def open(self, kind: Callable[[dict[str, Any]], Any], config: dict[str, Any]) -> None:
        common = {
            "bootstrap.servers": self._settings.bootstrap,
            "client.id": self._settings.client_id,
            "allow.auto.create.topics": False,
            "enable.metrics.push": False,
            "reconnect.backoff.max.ms": 1000,
            "retry.backoff.ms": 10,
            "socket.nagle.disable": True,
            "log_level": 0,  # Only fatal errors. Callers report the others once, in their own words.
            "logger": log,
            "error_cb": self._on_error,
            "throttle_cb": self._throttle.add,
        }

        def create() -> None:
            with librdkafka_login(self._settings) as login:
                self.native = kind(common | login | config)

        await self.call(create)

    @property
    def busy(self) -> bool:
        """Whether the thread is still in a call that its caller gave up. The client is then unusable."""
        return self._last_call is not None and not self._last_call.done()

    @property
    def timeout(self) -> float:
        return self._settings.timeout + self._throttle.remaining

    async def call(self, function: Callable[[], Result]) -> Result:
        """Run a blocking call. Raise KafkaException, or BrokerDown if the call exceeds its own timeout."""
        try:
            async with asyncio.timeout(2 * self.timeout + 1):
                return await asyncio.wrap_future(self._submit(function))
        except TimeoutError:
            raise self.error(KafkaError(KafkaError._TIMED_OUT), "Describe") from None

    def close(self, last_call: Callable[[Any], object]) -> Future[None]:
        """Pass the client to `last_call` and destroy it, in the background."""

        def finish() -> None:
            native, self.native = self.native, None
            if native is not None:
                with contextlib.suppress(KafkaException):
                    last_call(native)

        closed = self._submit(finish)
        self._calls.put(None)
        return closed

    def error(self, error: KafkaError, operation: Operation, **subject: str) -> BrokerError:
        """Translate an error. librdkafka's own codes are negative, and the broker's are positive."""
        code, where = error.code(), f"Kafka at {self._settings.bootstrap}"
        if code > 0:
            return translate(code, self._settings, operation=operation, **subject)
        if code in (KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT):
            return self.login_error or BrokerDown(f"{where} did not answer in time.")
        return self.login_error or BrokerDown(f"{where} cannot serve this client now: {_text(error)}.")

    def _on_error(self, error: KafkaError) -> None:
        """Note a failed login. librdkafka would retry for ever with the secret that it was given."""
        where = f"Kafka at {self._settings.bootstrap}"
        if error.code() == KafkaError._AUTHENTICATION:
            self.login_error = login_refused(self._settings, where)
        elif error.code() == KafkaError._SSL:
            self.login_error = LoginFailed(f"TLS with {where} failed: {_text(error)}.")

    def _submit(self, function: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()  # A call cannot be cancelled.
        self._calls.put((function, future))
        self._last_call = future
        return future

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                future.set_result(function())
            except Exception as error:
                # Without a traceback, no frame keeps the client or a secret alive.
                future.set_exception(kafka_exception(error).with_traceback(None))


def kafka_exception(error: Exception) -> BaseException:
    """Unwrap a fatal error. If callbacks run after one, confluent-kafka raises it inside a SystemError."""
    cause: BaseException = error
    while isinstance(cause, SystemError) and cause.__cause__ is not None:
        cause = cause.__cause__
    return cause


async def wait_until_closed(*closing: Future[None] | None) -> None:
    """Wait a short time for clients to close. While the broker is down, they may take much longer."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(CLOSE_SECONDS):
            await asyncio.gather(*map(asyncio.wrap_future, filter(None, closing)))


def _text(error: KafkaError) -> str:
    return printable(error.str(), 300).rstrip(".")
