"""The `[http]` section."""

from typing import Self

from pydantic import Field, field_validator, model_validator

from geowatch.api.model import Scope
from geowatch.settings import ConfigPath, Section


class TokenSettings(Section):
    name: str = Field(pattern=r"^[\w.@-]{1,64}$")
    file: ConfigPath
    scopes: frozenset[Scope] = Field(default=frozenset({"read"}), min_length=1)


class HttpSettings(Section):
    listen: str = "127.0.0.1:10190"
    token_file: ConfigPath | None = None
    tokens: tuple[TokenSettings, ...] = ()
    cert_file: ConfigPath | None = None
    key_file: ConfigPath | None = None
    max_body_bytes: int = Field(default=1 << 20, ge=1024)
    max_scans: int = Field(default=4, ge=1)

    @field_validator("listen")
    @classmethod
    def _host_and_port(cls, listen: str) -> str:
        _, colon, port = listen.rpartition(":")
        if not (colon and port.isascii() and port.isdigit() and int(port) < 65536):
            raise ValueError("write HOST:PORT, such as 127.0.0.1:10190")
        return listen

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        return self

    @property
    def host(self) -> str:
        """Empty for every address."""
        return self.listen.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.listen.rpartition(":")[2])
