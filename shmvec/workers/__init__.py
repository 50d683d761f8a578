"""Supervised processes that host objects and run what they are sent."""
