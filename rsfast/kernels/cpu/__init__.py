"""Numba kernels for the chain, and for the layers that take most of a training step.

Numba's cache watches only the file of the kernel itself: after editing threads.py or vectors.py, touch those.
"""
