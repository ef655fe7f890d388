"""Straightforward implementations that the tests compare Splatwear with and the benchmarks use as baselines."""
