"""Keep freed memory for the next step.

glibc gives a step's activations back to the kernel, and the next step has them cleared and mapped again, page by page.
On a CPU that costs a tenth of a small CLIP's step.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT = 2**25  # glibc's own limit: a larger block is always mapped afresh


def keep_freed_memory() -> None:
    """For the rest of this process's life, unless the user has tuned the allocator."""
    tuned = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
