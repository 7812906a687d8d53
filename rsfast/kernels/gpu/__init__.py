"""Triton kernels, and the autotuner that decides where they run. Every module here needs Triton."""
