"""The `[registry]` section. It names the files that hold secrets, and holds none itself."""

import re
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from geowatch.config.section import ConfigPath, Section

_HOST = r"(\[[0-9A-Fa-f:.]+\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?)(:\d{1,5})?"
_PATH = r"(/[\w.~%:+/-]*)?"
_URL = re.compile(rf"https?://{_HOST}{_PATH}", re.ASCII)
_TOKEN_URL = re.compile(rf"(https://{_HOST}|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?){_PATH}", re.ASCII)

_HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]+$")]
_HeaderValue = Annotated[str, Field(pattern=r"^[ -~]*$")]


class RegistrySettings(Section):
    url: str
    """The address of a Confluent-compatible registry. Apicurio's ends in `/apis/ccompat/v6` or `v7`."""
    timeout: float = Field(5, gt=0, le=60)
    """Seconds that the registry may take to answer."""

    ca_file: ConfigPath | None = None
    """PEM certificates of the CAs that may sign the registry's certificate. By default, the system's CAs."""
    cert_file: ConfigPath | None = None
    """This client's PEM certificate chain, for mutual TLS."""
    key_file: ConfigPath | None = None
    """The certificate's PEM private key. By default it is read from `cert_file`."""
    key_password_file: ConfigPath | None = None
    """A file with the key's password, if the key is encrypted."""
    username: str | None = Field(None, min_length=1)
    """The user or API key for a basic login. With `token_url`, the OAuth client id."""
    password_file: ConfigPath | None = None
    """A file with the password or API secret. With `token_url`, the OAuth client secret."""
    token_file: ConfigPath | None = None
    """A file with a bearer token that another program renews."""
    token_url: str | None = None
    """An OAuth 2 token endpoint for the client-credentials grant: https, or http on localhost. A CA in
    `ca_file` or one of the system's may sign its certificate."""
    token_scope: str | None = None
    """The scope to request from `token_url`."""
    headers: dict[_HeaderName, _HeaderValue] = Field(default_factory=dict)
    """HTTP headers for every request, such as Confluent Cloud's `target-sr-cluster`. Put no secret here."""

    @field_validator("url")
    @classmethod
    def _plain_url(cls, url: str) -> str:
        if not _URL.fullmatch(url):
            raise ValueError("write it as https://host:port or http://host:port, without a login or a query")
        return url.rstrip("/")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """A key that would be ignored is an error: its author believes the connection to be secured."""
        if (self.ca_file or self.cert_file) and not self.url.startswith("https:"):
            raise ValueError("ca_file and cert_file need a url that starts with https://")
        if self.token_file and (self.username or self.token_url):
            raise ValueError("give one login: username, token_file or token_url")
        if self.token_url is not None and not _TOKEN_URL.fullmatch(self.token_url):
            raise ValueError("token_url must be https (or http on localhost), without a login or a query")
        for key, needed in (
            ("key_file", "cert_file"),
            ("key_password_file", "cert_file"),
            ("username", "password_file"),
            ("password_file", "username"),
            ("token_url", "username"),
            ("token_scope", "token_url"),
        ):
            if getattr(self, key) is not None and getattr(self, needed) is None:
                raise ValueError(f"{key} needs {needed}")
        return self
