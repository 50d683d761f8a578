"""Steps, resets and their results, in shared buffers."""
