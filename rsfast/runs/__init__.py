"""Runs: what identifies one, the record of its results, and the folder that holds it."""
