"""Fills the holes in the zygote's heaps.

Importing leaves free blocks all over both heaps, and both allocators use those first. So nearly every object
that a worker made would be on a page of its own, which the kernel would have to copy. With the holes filled,
the worker's objects lie side by side.
"""

import ctypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# An allocator that hands out this many neighbours in a row has no scattered blocks of that size left.
NEIGHBOURS = 8
# This bounds the work, and the waste, under an allocator that never hands out neighbours.
MAX_BYTES_PER_SIZE = 256 << 10


def fill_holes() -> None:
    """Gives back free pages, and allocates the free blocks that lie among live ones, for good."""
    libc = ctypes.PyDLL(None)
    # Each fork would copy the entries of those pages. musl lacks this call, and gives them back unasked.
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    libc.malloc.restype = libc.PyObject_Malloc.restype = ctypes.c_size_t
    # These are the sizes for which glibc and CPython keep lists of free blocks.
    for size in range(24, 1033, 16):
        take_scattered_blocks(libc.malloc, size)
    for size in range(16, 513, 16):
        take_scattered_blocks(libc.PyObject_Malloc, size)


def take_scattered_blocks(allocate: "Callable[[int], int]", size: int) -> None:
    """Allocates blocks of one size until they come from unbroken free memory."""
    previous = in_a_row = 0
    for _ in range(MAX_BYTES_PER_SIZE // size):
        address = allocate(size)
        in_a_row = in_a_row + 1 if size <= address - previous <= size + 8 else 0
        if in_a_row == NEIGHBOURS:
            return
        previous = address
