"""What the benchmarks measure geowatch against. Each takes its job as one JSON argument."""
