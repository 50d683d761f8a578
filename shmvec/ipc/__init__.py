"""Segments, semaphores, channels and processes. Nothing here knows of RL."""
