"""Importing large libraries sooner, in processes that reslens owns."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_quickly(*unwanted: str) -> Iterator[None]:
    """The collector would walk the new modules again and again, and they are never garbage.

    Libraries that look for an `unwanted` package meanwhile do not find it. It imports afterwards.
    """
    hidden = [name for name in unwanted if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings report their objects as leaked


class _NoPandas:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def import_arrow_without_pandas() -> None:
    """Arrow imports pandas when it makes its first array. Now it does once a call needs it."""
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
