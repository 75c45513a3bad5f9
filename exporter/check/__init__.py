"""`geowatch-exporter --check`, which finds problems in the setup and says how to fix each one."""
