"""The rules for events: bytes in, outcomes out, no broker.

Nothing is imported here, so that reading the settings loads no geometry library. The ways in:

- `settings.RuleSettings`: field paths, limits and each rule's mode
- `layers.load_areas`, which gives `areas.Areas`: the operating areas
- `checker.Checker`, which gives `outcomes.Outcomes`: the rules on a batch
- `position.read_position`: where an event is, without judging it
"""
