"""Each module here is one benchmark: `python -m benchmarks.eager`."""
