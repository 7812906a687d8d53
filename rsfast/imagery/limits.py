"""Bounds far above real use, so that a crafted or mistaken file is refused before it fills memory or disk."""

from rsfast.runtime.errors import RsfastError

MAX_SIDE = 8192
MAX_PIXELS = MAX_SIDE * MAX_SIDE
MAX_IMAGE_BYTES = 1 << 30  # as a file, and decoded
MAX_EXPANSION = 200  # unpacked size over archive size
FREE_EXPANSION_BYTES = 1 << 30  # any archive may unpack to this much


def check_image_size(height: int, width: int, bytes_per_pixel: int) -> None:
    if height * width > MAX_PIXELS or height * width * bytes_per_pixel > MAX_IMAGE_BYTES:
        raise RsfastError(
            f"{width}x{height} pixels is over the limit for one image ({MAX_SIDE}x{MAX_SIDE} pixels and "
            f"{MAX_IMAGE_BYTES >> 30} GiB). Cut it into tiles."
        )


def check_file_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise RsfastError(
            f"the file is over the limit for one image ({MAX_IMAGE_BYTES >> 30} GiB). Cut it into tiles."
        )


def check_expansion(archive: str, packed: int, unpacked: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise RsfastError(
            f"{archive} unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
            "If you trust it, unpack it yourself and give the folder."
        )
