"""The exporter daemon: monitor, sampler, salted set, validator, dead letters and HTTP."""
