"""Adapters for each env API, and the blocks that step envs into given arrays."""
