"""The work of `geowatch dlq`, loaded only when one of its commands runs."""
