"""Validates events. It takes bytes, returns outcomes, and needs no broker.

Nothing is imported here, so that reading the settings loads no geometry library. The entry points:

- `settings.RuleSettings`: field paths, limits and each rule's mode
- `layers.load_areas`, which gives `areas.Areas`: the operating areas
- `checker.Checker`, which gives `outcomes.Outcomes`: the rules on a batch
- `position.read_position`: an event's position, without validation
"""
