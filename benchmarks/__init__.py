"""The published measurements. From the repository's root, `python -m benchmarks` lists and runs them."""
