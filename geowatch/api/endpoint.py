"""Where a client finds the exporter: flags, then the environment, then a client config file."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from geowatch.config.section import ConfigPath, Section, check, read_secret, read_toml
from geowatch.errors import BadInput

DEFAULT_URL = "http://127.0.0.1:10190"
SYSTEM_FILE = Path("/etc/geowatch/client.toml")


@dataclass(frozen=True)
class Endpoint:
    url: str = DEFAULT_URL
    token: str | None = field(default=None, repr=False)
    ca_file: Path | None = None


class ClientSettings(Section):
    url: str = DEFAULT_URL
    token_file: ConfigPath | None = None
    ca_file: ConfigPath | None = None


def find_endpoint(url: str | None = None, token_file: Path | None = None) -> Endpoint:
    """A config file's token goes only to that file's URL, never to one that a flag names instead."""
    saved = _client_settings()
    address = _checked(url or os.environ.get("GEOWATCH_URL") or saved.url)
    token = read_secret(token_file) if token_file else os.environ.get("GEOWATCH_TOKEN", "").strip()
    if not token and saved.token_file and address == _checked(saved.url):
        token = read_secret(saved.token_file)
    if not (token.isascii() and token.isprintable()):
        raise BadInput("The token must be one line of printable ASCII: check the token file.")
    ca_file = os.environ.get("GEOWATCH_CA_FILE")
    return Endpoint(address, token or None, Path(ca_file) if ca_file else saved.ca_file)


def _client_settings() -> ClientSettings:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    for path in (home / "geowatch" / "client.toml", SYSTEM_FILE):
        if os.path.exists(path):  # unlike Path.exists, false where a directory is closed to this user
            return check(ClientSettings, read_toml(path), path)
    return ClientSettings()


def _checked(url: str) -> str:
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    try:
        parts = urlsplit(url)
        fit = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        fit = False
    if not fit or parts.username is not None or parts.query or parts.fragment:
        raise BadInput(f"The exporter's URL must look like {DEFAULT_URL}, with no password or query in it.")
    return url
