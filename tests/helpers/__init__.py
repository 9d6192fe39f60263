"""Servers, store factories and sample photographs shared by tests and benchmarks."""
