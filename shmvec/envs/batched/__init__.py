"""Envs that are batched natively: a `gymnasium.vector.VectorEnv` or an EnvPool inside a worker."""
