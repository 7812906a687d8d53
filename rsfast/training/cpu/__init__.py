"""Numba forms of the layers that take most of a training step on a CPU, in fp32 and bf16.

Numba's cache watches only the file of the kernel itself: after editing launch.py or vectors.py, touch those.
"""
