"""Env dialects, and the blocks that step envs into given arrays."""
