"""Benchmarks. Each public module has `run(arguments) -> dict`, which includes `ratio`."""
