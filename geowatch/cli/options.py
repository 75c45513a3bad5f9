"""The options that several commands share, and helpers that parse them."""

import shlex
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from geowatch.errors import BadInput, NotFound, Unavailable
from geowatch.text import printable

if TYPE_CHECKING:
    from geowatch.api.client import Client
    from geowatch.api.endpoint import Endpoint
    from geowatch.api.validator import ValidatorState

Result = TypeVar("Result")


def not_empty(text: str | None) -> str | None:
    """Refuse an empty value, which is usually an unset variable in a script."""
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

global_flags: dict[str, str] = {}
"""The values of `--url` and `--token-file` that were given before the command's name, and `--context`."""


def request(model: Callable[..., Result], **fields: object) -> Result:
    """Build a request body from flags. An invalid flag raises BadInput with a one-line message."""
    from pydantic import ValidationError

    try:
        return model(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{first['loc'][0]}: {first['msg']}.") from None


def parse_point(text: str) -> tuple[float, float]:
    """Parse latitude and longitude. It also accepts the form that maps copy: `40.758, -73.985`."""
    from geowatch.spatial.grids import check_point

    try:
        lat, lon = map(float, text.replace(",", " ").replace("−", "-").split())
    except ValueError:
        raise BadInput(f"Give latitude and longitude in degrees, as in 40.758 -73.985, not: {text}") from None
    check_point(lat, lon)
    return lat, lon


def endpoint(url: str | None, token_file: Path | None) -> "Endpoint":
    from geowatch.api.endpoint import find_endpoint

    file = token_file or global_flags.get("token_file")
    return find_endpoint(
        url or global_flags.get("url", url), Path(file) if file else None, global_flags.get("context")
    )


def with_client(
    url: str | None,
    token_file: Path | None,
    work: "Callable[[Client], Awaitable[Result]]",
    *,
    changes: bool = False,
) -> Result:
    """Run `work`. With `changes`, first check which cluster answers, and name it on standard error."""
    import asyncio

    from geowatch.api.client import Client

    async def run() -> Result:
        async with Client(endpoint(url, token_file)) as client:
            if changes and (cluster := (await client.whoami()).cluster or client.endpoint.context):
                print(f"Cluster: {printable(cluster, 80)}", file=sys.stderr)
            return await work(client)

    return asyncio.run(run())


def program(client: "Client", url: str | None) -> str:
    """Return the start of a command that reaches the same exporter, for hints that the user may paste."""
    if context := client.endpoint.context:
        return shlex.join(["geowatch", "--context", context])
    return (
        shlex.join(["geowatch", "--url", client.endpoint.url])
        if url or global_flags.get("url")
        else "geowatch"
    )


async def validator_of(client: "Client") -> "ValidatorState | None":
    try:
        return await client.validator()
    except NotFound:
        return None


async def choose_topic(client: "Client", topic: str | None) -> str:
    """Return the named topic, or else the only one, or else the only one with a `skewed` group.

    If the only topics are the validator's input and output, they are one stream, and the output is chosen.
    """
    if topic is not None:
        return topic
    topics = (await client.state()).topics
    if not topics:
        raise Unavailable("The exporter sees no topic yet: `geowatch status` says why.")
    skewed = [state for state in topics if any(group.verdict == "skewed" for group in state.groups)]
    for candidates in (topics, skewed):
        if len(candidates) == 1:
            return candidates[0].topic
    validator = await validator_of(client)
    if validator and {state.topic for state in topics} == {validator.input_topic, validator.output_topic}:
        return validator.output_topic
    names = ", ".join(state.topic for state in topics[:10]) + (", …" if len(topics) > 10 else "")
    raise BadInput(f"Several topics are watched: choose one with --topic ({names}).")
