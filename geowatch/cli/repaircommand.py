"""Passes dead letters through the user's own command, on the user's machine, and replays what it prints.

The command runs once for each letter, so an output can never be given to the wrong letter.
"""

import asyncio
import contextlib
import os
import signal
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from geowatch.api.client import Client
from geowatch.api.deadletters import ExportedLetter, Filter, Position, Replacement, ReplayRequest
from geowatch.api.export import exported_letters
from geowatch.errors import BadInput, Unavailable
from geowatch.text import printable

COMMAND_SECONDS = 60
MAX_OUTPUT_BYTES = 700_000
"""As base64, this still fits the exporter's default limit on a request."""
MAX_LETTERS = 200_000
MAX_TOTAL_BYTES = 512 << 20
_CONCURRENT_COMMANDS = 4
_REQUEST_LETTERS = 1000
_REQUEST_BYTES = 500_000
_NOTHING_SENT = "Nothing was sent."


class _Letter(NamedTuple):
    position: Position
    replacement: Replacement | None

    @property
    def size(self) -> int:
        return len(self.replacement.model_dump_json()) if self.replacement else 0

    @property
    def order(self) -> tuple[int, ...]:
        return self.position.partition, *map(int, str(self.position.offset).split("-"))


@dataclass
class CommandResults:
    """The letters to replay, each with the command's output if that differs from its value."""

    letters: list[_Letter] = field(default_factory=list)
    left_out: int = 0
    """Letters for which the command printed nothing."""

    def requests(self, body: ReplayRequest) -> Iterator[ReplayRequest]:
        """Split the replay into requests that fit the exporter's limits, oldest letters first."""
        batch: list[_Letter] = []
        size = 0
        for letter in sorted(self.letters, key=lambda letter: letter.order):
            if batch and (len(batch) == _REQUEST_LETTERS or size + letter.size > _REQUEST_BYTES):
                yield _request(body, batch)
                batch, size = [], 0
            batch.append(letter)
            size += letter.size
        yield _request(body, batch)


def _request(body: ReplayRequest, letters: Sequence[_Letter]) -> ReplayRequest:
    records = [letter.position for letter in letters]
    replacements = [letter.replacement for letter in letters if letter.replacement]
    return body.model_copy(update={"records": records, "replacements": replacements or None})


async def pass_through(client: Client, topic: str, body: ReplayRequest, command: str) -> CommandResults:
    """Run the command on every letter before any is sent, so that a faulty command changes nothing."""
    results, size = CommandResults(), 0
    which = body.records or Filter(**body.model_dump(include=set(Filter.model_fields)))
    slots = asyncio.Semaphore(_CONCURRENT_COMMANDS)

    async def process(letter: ExportedLetter) -> None:
        nonlocal size
        try:
            processed = await _processed(letter, command, force=body.force)
        finally:
            slots.release()
        if processed is None:
            results.left_out += 1
            return
        results.letters.append(processed)
        size += processed.size
        if len(results.letters) > MAX_LETTERS or size > MAX_TOTAL_BYTES:
            limits = f"{MAX_LETTERS:,} letters and {MAX_TOTAL_BYTES >> 20} MiB"
            raise BadInput(f"--command takes at most {limits}: use --since and --until. {_NOTHING_SENT}")

    try:
        async with asyncio.TaskGroup() as tasks:
            async for letter in exported_letters(client, topic, which):
                await slots.acquire()
                tasks.create_task(process(letter))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return results


async def _processed(letter: ExportedLetter, command: str, *, force: bool) -> _Letter | None:
    position, name = (
        Position(partition=letter.partition, offset=letter.offset),
        f"{letter.partition}:{letter.offset}",
    )
    if letter.pointer or (not force and (letter.replayed or letter.dismissed)):
        return _Letter(position, None)
    if letter.decode_error:
        raise Unavailable(f"The letter {name} cannot be decoded. {letter.decode_error} {_NOTHING_SENT}")
    value = letter.decoded.encode() if letter.decoded else b64decode(letter.value_base64 or "")
    output = await _run(command, value, name)
    if not output.strip():
        return None
    # Tools such as jq end their output with a newline, which is not part of the event.
    if output.endswith(b"}\n") and not value.endswith(b"\n"):
        output = output[:-1]
    if output == value:
        return _Letter(position, None)
    if letter.decoded is None:
        return _Letter(position, Replacement(**dict(position), value_base64=b64encode(output).decode()))
    try:
        return _Letter(position, Replacement(**dict(position), decoded=output.decode()))
    except UnicodeDecodeError:
        raise BadInput(
            f"For the letter {name}, the command must print JSON in UTF-8. {_NOTHING_SENT}"
        ) from None


async def _run(command: str, value: bytes, name: str) -> bytes:
    """Return what the command prints for one value. Its errors go to the user's terminal."""
    pipe = asyncio.subprocess.PIPE
    starting = asyncio.create_task(
        asyncio.create_subprocess_shell(command, stdin=pipe, stdout=pipe, process_group=0)
    )
    problem = None
    try:
        # asyncio can wait for ever if it is cancelled while it connects a process's pipes.
        process = await asyncio.shield(starting)
        assert process.stdin is not None
        assert process.stdout is not None
        async with asyncio.timeout(COMMAND_SECONDS):
            process.stdin.write(value)
            process.stdin.close()
            try:
                await process.stdout.readexactly(MAX_OUTPUT_BYTES + 1)
                problem = f"printed more than {MAX_OUTPUT_BYTES:,} bytes"
            except asyncio.IncompleteReadError as ended:
                if (status := await process.wait()) == 0:
                    return ended.partial
                problem = f"exited with status {status}"
    except TimeoutError:
        problem = f"did not end within {COMMAND_SECONDS} s"
    finally:
        process = await starting
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.communicate()
    raise BadInput(f"For the letter {printable(name)}, the command {problem}. {_NOTHING_SENT}")
