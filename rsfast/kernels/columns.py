"""The columns of the parameter table, which holds one float32 row for each image.

A closed gate leaves the values that change nothing, so a row needs no flags beside them.
Numba and Triton bake these numbers into cached kernels: add new columns at the end.
"""

# The random resized crop's window, in whole pixels of the stored image.
CROP_TOP, CROP_LEFT, CROP_HEIGHT, CROP_WIDTH = 0, 1, 2, 3

# Three factors, and a shift in turns of the colour wheel.
BRIGHTNESS, CONTRAST, SATURATION, HUE = 4, 5, 6, 7

HORIZONTAL_FLIP, VERTICAL_FLIP = 8, 9  # 0 or 1
COS, SIN = 10, 11  # of the anticlockwise rotation
GRAYSCALE, AUTO_CONTRAST = 12, 13  # 0 or 1
BLUR_SIGMA = 14  # 0 for no blur

# The half-open box that CutMix fills from the batch's previous image, and its share of the area.
BOX_TOP, BOX_LEFT, BOX_BOTTOM, BOX_RIGHT, BOX_SHARE = 15, 16, 17, 18, 19

COUNT = 20
