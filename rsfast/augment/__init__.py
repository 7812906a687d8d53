"""The SLT chain: its description, its random parameters, a reference and fused kernels."""
