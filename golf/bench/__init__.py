"""Benchmarks of the trainer beside its peers."""
