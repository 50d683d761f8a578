"""Whole episodes, played inside the workers, and parameter evaluation."""
