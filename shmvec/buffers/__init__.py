"""How spaces and infos lie in shared memory."""
