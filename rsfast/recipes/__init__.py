"""The published methods, as settings and short compositions of training stages."""
