"""The `[kafka]` section. It names the files that hold secrets, and holds none itself."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from geowatch.config.section import ConfigPath, Section

DEFAULT_PORT = 9092

_ADDRESS = re.compile(
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(?P<port>\d{1,5}))?"
)
_TLS_KEYS = ("ca_file", "cert_file", "key_file", "key_password_file")
_TOKEN_KEYS = ("token_file", "token_url", "token_scope", "token_extensions")
_SASL_KEYS = ("sasl_mechanism", "aws_region", "username", "password_file", *_TOKEN_KEYS)
_TOKEN_URL = re.compile(r"(https://[^/@?#\s]+|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?)(/[^?#\s]*)?")


def _addresses(bootstrap: str) -> list[tuple[str, int]]:
    found = []
    for part in bootstrap.split(","):
        match = _ADDRESS.fullmatch(part.strip())
        if not match or not 0 < (port := int(match["port"] or DEFAULT_PORT)) < 65536:
            raise ValueError(
                "write it as host:port, or several with commas between, without a scheme or a login"
            )
        found.append((match["v6"] or match["host"], port))
    return found


class KafkaSettings(Section):
    bootstrap: str
    """Brokers as `host:port`, separated by commas or in a list. The default port is 9092."""
    client_id: str = Field("geowatch", min_length=1, max_length=200)
    """The client's name in the broker's logs and quotas."""
    timeout: float = Field(10, gt=0, le=600)
    """Seconds that one request may take."""
    straggler_wait: float = Field(2, gt=0, le=600)
    """Seconds that a poll waits for the other brokers after one has answered. Raise it for a distant
    broker."""
    compression: Literal["zstd", "lz4", "snappy", "gzip", "none"] = "zstd"
    """The codec of all that geowatch writes. Choose `gzip` for readers without zstd, such as KafkaJS."""

    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    """Whether to use TLS, a SASL login, both or neither."""
    ca_file: ConfigPath | None = None
    """PEM certificates of the CAs that may sign the brokers' certificates. By default, the system's CAs."""
    cert_file: ConfigPath | None = None
    """This client's PEM certificate chain, for mutual TLS."""
    key_file: ConfigPath | None = None
    """The certificate's PEM private key. By default it is read from `cert_file`."""
    key_password_file: ConfigPath | None = None
    """A file with the key's password, if the key is encrypted."""
    sasl_mechanism: (
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] | None
    ) = None
    """How to log in. It is required with a SASL protocol."""
    username: str | None = Field(None, min_length=1)
    """The SASL user. With `token_url`, the OAuth client id. With `AWS_MSK_IAM`, an access key id."""
    password_file: ConfigPath | None = None
    """A file with the password. With `token_url`, the OAuth client secret. With `AWS_MSK_IAM`, the secret
    access key."""
    token_file: ConfigPath | None = None
    """A file with an OAUTHBEARER token that another program renews."""
    token_url: str | None = None
    """An OAuth 2 token endpoint for the client-credentials grant: https, or http on localhost. A CA in
    `ca_file` or one of the system's may sign its certificate."""
    token_scope: str | None = None
    """The scope to request from `token_url`."""
    token_extensions: dict[str, str] = Field(default_factory=dict)
    """SASL extensions to send with the token."""
    aws_region: str | None = Field(None, pattern=r"^[a-z0-9-]{1,40}$")
    """The cluster's region, for `AWS_MSK_IAM`. Without `username`, the keys come from AWS's default
    credential chain."""
    principal: str | None = Field(None, pattern=r"^\w+:.+")
    """The name in printed ACL commands, such as `User:geowatch`. By default it comes from the login. Set it
    if the broker maps logins to other names."""

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return _addresses(self.bootstrap)

    @property
    def uses_tls(self) -> bool:
        return self.security_protocol.endswith("SSL")

    @property
    def uses_sasl(self) -> bool:
        return self.security_protocol.startswith("SASL")

    @property
    def wire_mechanism(self) -> str | None:
        """The mechanism that the broker sees. MSK takes an IAM login as an OAuth token."""
        return "OAUTHBEARER" if self.sasl_mechanism == "AWS_MSK_IAM" else self.sasl_mechanism

    @field_validator("bootstrap", mode="before")
    @classmethod
    def _list_or_text(cls, value: object) -> object:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return ",".join(value)
        return value

    @field_validator("bootstrap")
    @classmethod
    def _readable(cls, value: str) -> str:
        return ",".join(
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in _addresses(value)
        )

    @field_validator("security_protocol", "sasl_mechanism", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.upper() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """A key that would be ignored is an error: its author believes the connection to be secured."""
        if not self.uses_tls:
            self._forbid(_TLS_KEYS, 'needs security_protocol = "SSL" or "SASL_SSL"')
        elif self.cert_file is None:
            self._forbid(("key_file", "key_password_file"), "needs cert_file")
        if not self.uses_sasl:
            self._forbid(_SASL_KEYS, 'needs security_protocol = "SASL_SSL" or "SASL_PLAINTEXT"')
        elif self.sasl_mechanism is None:
            self._require(("sasl_mechanism",), self.security_protocol)
        elif self.sasl_mechanism == "AWS_MSK_IAM":
            keys = ("username", "password_file") if self.username or self.password_file else ()
            self._require(("aws_region", *keys), self.sasl_mechanism)
            self._forbid(_TOKEN_KEYS, 'needs sasl_mechanism = "OAUTHBEARER"')
        elif self.aws_region is not None:
            raise ValueError('aws_region needs sasl_mechanism = "AWS_MSK_IAM"')
        elif self.sasl_mechanism == "OAUTHBEARER":
            self._one_token_source()
        else:
            self._require(("username", "password_file"), self.sasl_mechanism)
            self._forbid(_TOKEN_KEYS, 'needs sasl_mechanism = "OAUTHBEARER"')
        return self

    def _one_token_source(self) -> None:
        if (self.token_file is None) == (self.token_url is None):
            raise ValueError("OAUTHBEARER needs either token_file or token_url")
        if self.token_url is None:
            self._forbid(("username", "password_file", "token_scope"), "needs token_url, with OAUTHBEARER")
        elif not _TOKEN_URL.fullmatch(self.token_url):
            raise ValueError("token_url must be https (or http on localhost), without a login or a query")
        else:
            self._require(("username", "password_file"), "token_url")

    def _forbid(self, keys: tuple[str, ...], why: str) -> None:
        for key in keys:
            if getattr(self, key) not in (None, {}):
                raise ValueError(f"{key} {why}")

    def _require(self, keys: tuple[str, ...], by: str) -> None:
        if missing := [key for key in keys if getattr(self, key) is None]:
            raise ValueError(f"{by} needs {' and '.join(missing)}")
