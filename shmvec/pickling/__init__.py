"""How the user's objects reach a worker and come back. None of it is on the hot path."""
