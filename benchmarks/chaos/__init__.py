"""Kills, stops and interrupts each class that owns workers, and compares its results with a serial model."""
