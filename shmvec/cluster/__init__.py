"""Launches worker objects on Ray."""
