"""The demo: a broker, a city's traffic, a consumer group that lags, and the exporter."""
