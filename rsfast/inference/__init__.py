"""Frozen models and what they are used for."""
