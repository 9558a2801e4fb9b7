"""Sizes that the plans of sorts and running totals share."""

WARP = 32


def power_of_two(size: int) -> int:
    """The least that is not below a positive `size`."""
    return 1 << (size - 1).bit_length()


def redeal_bytes(threads: int, team: int, width: int, items: int, element_bytes: int) -> int:
    """The shared memory that `redeal` in stripes.cuh declares."""
    return threads * items // WARP * (WARP + width) * element_bytes if team > 1 and items > 1 else 0
