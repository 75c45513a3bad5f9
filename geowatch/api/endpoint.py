"""Finds the exporter's URL and token: first in flags, then in the environment, then in `client.toml`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from geowatch.config.section import ClusterName, ConfigPath, Section, check, read_secret, read_toml
from geowatch.errors import BadInput
from geowatch.text import printable

DEFAULT_URL = "http://127.0.0.1:10190"
SYSTEM_FILE = Path("/etc/geowatch/client.toml")


@dataclass(frozen=True)
class Endpoint:
    url: str = DEFAULT_URL
    token: str | None = field(default=None, repr=False)
    ca_file: Path | None = None
    context: str | None = None
    """The name of the context in `client.toml` that gave these values."""
    cluster: str | None = None
    """The exporter must have this name, or it refuses every request."""


class ContextSettings(Section):
    url: str
    token_file: ConfigPath | None = None
    ca_file: ConfigPath | None = None
    cluster: ClusterName | None = None


class ClientSettings(Section):
    url: str = DEFAULT_URL
    token_file: ConfigPath | None = None
    ca_file: ConfigPath | None = None
    context: str | None = None
    contexts: dict[ClusterName, ContextSettings] = {}


def context_names() -> list[str]:
    return list(_client_settings().contexts)


def find_endpoint(
    url: str | None = None, token_file: Path | None = None, context: str | None = None
) -> Endpoint:
    """Find the exporter. A token in `client.toml` is used only with the URL beside it."""
    if url and context:
        raise BadInput("Give either --url or --context.")
    saved = _client_settings()
    if not url:
        context = context or os.environ.get("GEOWATCH_CONTEXT")
        context = context or (None if os.environ.get("GEOWATCH_URL") else saved.context)
    if context and url == "":
        raise BadInput(f"--url is empty. To use the context {printable(context, 40)}, leave it out.")
    if context:
        return _from_context(saved, context, token_file)
    address = _normalize_url(url or os.environ.get("GEOWATCH_URL") or saved.url)
    token = read_secret(token_file) if token_file else os.environ.get("GEOWATCH_TOKEN", "").strip()
    if not token and saved.token_file and address == _normalize_url(saved.url):
        token = read_secret(saved.token_file)
    ca_file = os.environ.get("GEOWATCH_CA_FILE")
    return Endpoint(address, _checked_token(token), Path(ca_file) if ca_file else saved.ca_file)


def _from_context(saved: ClientSettings, name: str, token_file: Path | None) -> Endpoint:
    """Variables are ignored, since their token may belong to another cluster."""
    if (found := saved.contexts.get(name)) is None:
        known = f"it has {', '.join(saved.contexts)}" if saved.contexts else "add a [contexts.NAME] section"
        raise BadInput(f"client.toml has no context {printable(name, 40)}: {known}.")
    token_file = token_file or found.token_file
    token = _checked_token(read_secret(token_file)) if token_file else None
    return Endpoint(_normalize_url(found.url), token, found.ca_file, name, found.cluster)


def _checked_token(token: str) -> str | None:
    if not (token.isascii() and token.isprintable()):
        raise BadInput("The token must be one line of printable ASCII: check the token file.")
    return token or None


def _client_settings() -> ClientSettings:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    for path in (home / "geowatch" / "client.toml", SYSTEM_FILE):
        if os.path.exists(path):  # unlike Path.exists, false if this user may not read the directory
            return check(ClientSettings, read_toml(path), path)
    return ClientSettings()


def _normalize_url(url: str) -> str:
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.username is not None or parts.query or parts.fragment:
        raise BadInput(f"The exporter's URL must look like {DEFAULT_URL}, with no password or query in it.")
    return url
