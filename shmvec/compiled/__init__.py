"""Everything that needs numba."""
