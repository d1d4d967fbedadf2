"""Importing large libraries sooner, in processes that reslens owns."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_quickly() -> Iterator[None]:
    """The collector would walk the new modules again and again, and they are never garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings report their objects as leaked
