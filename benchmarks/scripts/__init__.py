"""Programs that the benchmarks start in a process of their own."""
