"""Triton kernels for frozen inverted-residual blocks, and the self-check that decides where they run.

Importing this package needs Triton.
"""

from rsfast.inference.fused.engines import fastest_on_gpu
from rsfast.inference.fused.fusing import fuse_blocks
from rsfast.inference.fused.health import check_kernels

__all__ = ["check_kernels", "fastest_on_gpu", "fuse_blocks"]
