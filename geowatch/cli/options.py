"""Options that several commands take, and what they lead to."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from geowatch.errors import BadInput, NotFound, Unavailable

if TYPE_CHECKING:
    from geowatch.api.client import Client
    from geowatch.api.endpoint import Endpoint
    from geowatch.api.validator import ValidatorState

Result = TypeVar("Result")


def not_empty(text: str | None) -> str | None:
    """A script's unset variable must not pass for a name."""
    if text == "":
        raise typer.BadParameter("it is empty")
    return text


Url = Annotated[
    str | None,
    typer.Option(
        "--url", metavar="URL", help="The exporter. Default: $GEOWATCH_URL, client.toml, localhost."
    ),
]
TokenFile = Annotated[
    Path | None,
    typer.Option("--token-file", metavar="FILE", help="Default: $GEOWATCH_TOKEN, then client.toml."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Topic = Annotated[
    str | None,
    typer.Option("--topic", "-t", callback=not_empty, help="Needed when several topics are watched."),
]

before_the_command: dict[str, str] = {}
"""`--url` and `--token-file` where they stand before the command's name."""


def endpoint(url: str | None, token_file: Path | None) -> "Endpoint":
    from geowatch.api.endpoint import find_endpoint

    file = token_file or before_the_command.get("token_file")
    return find_endpoint(url or before_the_command.get("url"), Path(file) if file else None)


def with_client(
    url: str | None, token_file: Path | None, work: "Callable[[Client], Awaitable[Result]]"
) -> Result:
    import asyncio

    from geowatch.api.client import Client

    async def run() -> Result:
        async with Client(endpoint(url, token_file)) as client:
            return await work(client)

    return asyncio.run(run())


async def validator_of(client: "Client") -> "ValidatorState | None":
    try:
        return await client.validator()
    except NotFound:
        return None


async def choose_topic(client: "Client", topic: str | None) -> str:
    """The named topic; else the only one, the only one with a `skewed` group, or the validator's output.

    The last holds only where the validator's input is the one other topic: the two are then one stream.
    """
    if topic is not None:
        return topic
    topics = (await client.state()).topics
    if not topics:
        raise Unavailable("The exporter sees no topic yet: `geowatch status` says why.")
    skewed = [one for one in topics if any(group.verdict == "skewed" for group in one.groups)]
    for candidates in (topics, skewed):
        if len(candidates) == 1:
            return candidates[0].topic
    validator = await validator_of(client)
    if validator and {one.topic for one in topics} == {validator.input_topic, validator.output_topic}:
        return validator.output_topic
    names = ", ".join(one.topic for one in topics[:10]) + (", …" if len(topics) > 10 else "")
    raise BadInput(f"Several topics are watched: choose one with --topic ({names}).")
