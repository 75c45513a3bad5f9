"""`geowatch plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from geowatch.cli import options
from geowatch.cli.changing import Why, show_outcome, topic_to_salt
from geowatch.commandline import command_line
from geowatch.errors import BadInput
from geowatch.textfile import read_text

if TYPE_CHECKING:
    from geowatch.api.client import Client
    from geowatch.api.plan import Plan

MAX_PLAN_BYTES = 4 << 20

app = command_line()


@app.command(epilog='Example: geowatch plan --apply --why "Friday night in Midtown"')
def plan(
    topic: options.Topic = None,
    apply: Annotated[bool, typer.Option("--apply", help="Make the changes.")] = False,
    require: Annotated[
        Literal["none", "entity", "cell"] | None,
        typer.Option(help="The order that changes must keep. Default: the exporter's setting."),
    ] = None,
    saved: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Use a plan that --json printed earlier.")
    ] = None,
    why: Why = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Show the fewest salts that would even out a topic, and apply them."""
    if saved and require:
        raise BadInput("--require shapes a new plan, so it cannot go with --from.")
    reviewed = _read_plan(saved) if saved else None

    async def work(client: "Client") -> None:
        name = await topic_to_salt(client, topic or (reviewed.topic if reviewed else None))
        chosen = reviewed or await client.plan(name, require)
        salted = await client.apply(name, chosen, why) if apply else None
        show_outcome(chosen, salted, as_json, "add --apply to do it")

    options.with_client(url, token_file, work)


def _read_plan(path: Path) -> "Plan":
    from pydantic import ValidationError

    from geowatch.api.plan import Plan

    try:
        return Plan.model_validate_json(read_text(path, MAX_PLAN_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise BadInput(
            f"{path} is not a plan from `geowatch plan --json` ({where}: {first['msg']})."
        ) from None
