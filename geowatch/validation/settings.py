"""The public name of the rules' settings, which are defined with the other config sections."""

from geowatch.config.rules import RuleSettings

__all__ = ["RuleSettings"]
