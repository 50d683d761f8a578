"""Envs that outlive their trainer."""
