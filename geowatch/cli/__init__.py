"""The `geowatch` command line."""
