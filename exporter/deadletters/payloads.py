"""Decodes the values of dead letters, with the format and the field paths of each letter's source topic.

The first use of a schema asks the registry, so the daemon calls these methods in a thread.
"""

from functools import lru_cache
from typing import NamedTuple

import msgspec

from exporter.deadletters.letter import DeadLetter
from geowatch.config.daemon import Config
from geowatch.config.rules import RuleSettings
from geowatch.validation.codecs.decoder import Decoder
from geowatch.validation.rules import InvalidEvent

_CACHED_SOURCES = 64


class DecodedValue(NamedTuple):
    encoding: str
    """The format and the schema, in words."""
    json: bytes


class Payloads:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._default_rules = config.validator or RuleSettings()
        # Anyone who writes a letter can name a source, so the number of sources has no limit.
        self._for_source = lru_cache(_CACHED_SOURCES)(self._source_settings)

    def rules(self, letter: DeadLetter) -> RuleSettings:
        return self._for_source(letter.why.topic)[0]

    def decoder(self, letter: DeadLetter) -> Decoder:
        return self._for_source(letter.why.topic)[1]

    def _source_settings(self, topic: str | None) -> tuple[RuleSettings, Decoder]:
        config, rules = self._config, self._default_rules
        if topic is not None and not (config.validator and topic == config.validator.input_topic):
            rules = next((stream.rules(rules) for stream in config.streams if stream.covers(topic)), rules)
        return rules, Decoder(rules, config.registry)

    def decoded(self, letter: DeadLetter) -> DecodedValue | None:
        """Return a value that has a schema as JSON, or None for any other value.

        Raise `Unavailable` if the registry cannot give the schema now.
        """
        value, headers = letter.record.value, letter.record.headers
        if not value or letter.stopped_workers:
            return None
        decoder = self.decoder(letter)
        try:
            encoding = decoder.describe(value, headers)
            if encoding is None:
                return None
            return DecodedValue(encoding, msgspec.json.encode(decoder.decode(value, headers)))
        except InvalidEvent:
            return None

    def as_json(self, letter: DeadLetter) -> bytes | None:
        decoded = self.decoded(letter)
        return decoded and decoded.json
