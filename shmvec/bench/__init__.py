"""Measuring and checking envs, for the commands and the benchmarks."""
