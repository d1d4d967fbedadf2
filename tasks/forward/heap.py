"""Keeps a CPU process's memory near what a long forward pass really holds.

glibc often does not reuse the place of a freed tensor, so the process grows with every block.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from reslens.tasks.models.blocks import Stack

# Below this, a pass leaves little behind, and taking the pages back would slow it down.
_FEWEST_TOKENS = 2048


@contextmanager
def trimming_heap(stack: Stack, n_tokens: int) -> Iterator[None]:
    """While it is entered, freed memory goes back to the system after each block."""
    with ExitStack() as hooks:
        is_long = n_tokens >= _FEWEST_TOKENS
        if is_long and stack.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            for block in stack.blocks:
                hooks.enter_context(block.register_forward_hook(_trim))
        yield


def _trim(*_: Any) -> None:
    ctypes.CDLL(None).malloc_trim(0)
