"""Makes glibc keep freed memory for the next step, which needs the same amounts again.

Left alone, it hands every large tensor back to the system, and a step spends a third of its time
on page faults.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From malloc.h.
_NEVER = -1
_HUGE_PAGE_HEAP_BYTES = 4 << 30  # Address space only; a page takes memory when it is first used.


@functools.cache
def keep_freed_memory() -> None:
    """Holds for the rest of the process. Does nothing where there is no glibc."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    libc.mallopt(_M_ARENA_MAX, 1)  # What one thread frees, any other can use.
    # Most systems give huge pages only on request, and a request covers only the present heap.
    libc.malloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(_HUGE_PAGE_HEAP_BYTES)
    if start := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
