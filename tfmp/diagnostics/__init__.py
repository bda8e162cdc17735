"""Checks and benchmarks. They use the trainer, which never uses them."""
