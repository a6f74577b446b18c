"""The benchmarks. Each runs as `python -m bench.races.NAME`, and prints a table."""
