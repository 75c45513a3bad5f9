"""Building blocks of every config section."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo

from geowatch.errors import BadInput
from geowatch.textfile import read_text

MAX_SECRET_BYTES = 64 * 1024
CREDENTIALS = "CREDENTIALS_DIRECTORY"


class Section(BaseModel):
    """A table of the config file. Errors never quote a value, since it may be a secret."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    if path.parts[:1] == (f"${CREDENTIALS}",):
        if CREDENTIALS not in os.environ:
            raise ValueError(f"${CREDENTIALS} is set only under systemd: run it there, or set the variable")
        return Path(os.environ[CREDENTIALS], *path.parts[1:])
    directory: Path = (info.context or {}).get("directory", Path.cwd())
    return directory / os.path.expanduser(path)


ConfigPath = Annotated[Path, AfterValidator(_beside_the_file)]
"""A path that, when relative, starts at the config file. It may start with `$CREDENTIALS_DIRECTORY`."""


def read_secret(path: Path) -> str:
    """The one secret in a file, without the white space around it."""
    secret = read_text(path, MAX_SECRET_BYTES).strip()
    if not secret:
        raise BadInput(f"{path} is empty: put the secret in it, or remove the setting that names it.")
    return secret
