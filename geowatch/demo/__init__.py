"""Everything at once: a broker, a city's traffic, a consumer that cannot keep up, and the exporter."""
