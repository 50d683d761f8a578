"""Fixed-length rollouts for on-policy learners."""
