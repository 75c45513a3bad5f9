"""Helpers for the codecs' tests."""

from geowatch.config.rules import RuleSettings
from geowatch.validation.checker import Checker
from geowatch.validation.codecs.decoder import Decoder
from geowatch.validation.reference import ReferenceChecker

FLAT = {"lon_field": "lon", "lat_field": "lat", "required": ("lon", "lat")}


def decoder_for(registry, **settings):
    return Decoder(RuleSettings(**settings), registry.settings())


def judge(registry, value, headers=None, areas=None, entity_field=None, **settings):
    """Return one record's outcome, on which the batch path and the reference path must agree."""
    rules = RuleSettings(**settings)
    options = {"entity_field": entity_field, "registry": registry and registry.settings()}
    outcome = Checker(rules, areas, **options).check([value], [headers])[0]
    assert outcome == ReferenceChecker(rules, areas, **options).check(value, headers)
    return outcome
