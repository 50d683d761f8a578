"""Translations of the engine into the interfaces that trainers expect."""
