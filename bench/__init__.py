"""Benchmarks: `races/` times ours beside the `peers/`, into `results/`. The other files are shared."""
