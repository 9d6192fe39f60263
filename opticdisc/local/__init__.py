"""Execution on this machine: the process pool, output directories, `submit` and `up`."""
