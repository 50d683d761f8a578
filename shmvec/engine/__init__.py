"""The worker loop, its supervisor and its client."""
