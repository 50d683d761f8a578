"""Rollouts, episodes, parameter evaluation and datasets."""
