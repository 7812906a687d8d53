"""Scenes and labelled shapes, listed as samples.

These modules import rasterio, pyogrio and shapely, so import them only inside a function that needs them.
"""
