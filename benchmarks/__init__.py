"""The benchmarks that produce the timings and accuracy metrics in the docs."""
