"""A user's own function, from `module:function`, `file.py:function` or Python itself.

It is loaded only where an option names it, and is called only in the driver. So workers need not
have its file, and nothing that is stored can make it run.
"""

import functools
import hashlib
import importlib
import inspect
import marshal
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reslens.core.errors import InputError, ReslensError, first_line

_PLAIN_TYPES = (str, bytes, int, float, list, tuple, dict, type(None))
_MAIN_GUARD = re.compile(rb"""^if __name__ == ["']__main__["']""", re.MULTILINE)
_neighbours: set[str] = set()  # the modules that plug-ins have imported from their own folders


@dataclass(frozen=True)
class Plugin:
    flag: str  # the option that named it
    reference: str  # as it is typed on the command line
    name: str
    function: Callable[..., Any]
    can_be_typed: bool = True  # whether the reference finds the function from a command line

    def __str__(self) -> str:
        return self.reference

    def call(self, example_id: int, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except (Exception, SystemExit) as error:  # it is the user's code
            where = f"{self.flag} {self.reference} fails on example {example_id}"
            raise ReslensError(f"{where}: {_cause(error)}") from error

    def bad_result(self, example_id: int, result: Any, wanted: str) -> ReslensError:
        return ReslensError(
            f"{self.flag} {self.reference} gives {result!r:.60} for example {example_id}, "
            f"and must give {wanted}"
        )

    @functools.cached_property
    def digest(self) -> str:
        """It changes with the function's file, and with the plain values that are bound to it."""
        parts = "\n".join(_definition(self.function))
        return hashlib.sha256(parts.encode(errors="replace")).hexdigest()[:16]


def load_plugin(given: Any, flag: str, parameters: Sequence[str]) -> Plugin:
    """`given` is a function or names one. It must take `parameters`, by position."""
    if isinstance(given, Plugin):
        return given
    if isinstance(given, str):
        plugin = Plugin(flag, given, given.rpartition(":")[2], _import_function(given, flag))
    elif callable(given):
        inner = given.func if isinstance(given, functools.partial) else given
        name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        place = _place_of(given)
        plugin = Plugin(flag, f"{place or inner.__module__}:{name}", name, given, bool(place))
    else:
        raise InputError(f"{flag} {given!r:.60}: give a function, or its name as file.py:function")
    try:
        inspect.signature(plugin.function).bind(*parameters)
    except (TypeError, ValueError):
        wanted = f"{plugin.name}({', '.join(parameters)})"
        raise InputError(f"{flag} {plugin.reference} must be a function {wanted}") from None
    return plugin


def _place_of(function: Any) -> str | None:
    """The file or module that gives this very function when it is loaded, and starts nothing."""
    if not inspect.isfunction(function):
        return None
    names, file = function.__globals__, Path(function.__code__.co_filename)
    module: str = function.__module__
    if names.get(function.__name__) is not function:
        return None
    if module != "__main__" and names.get("__package__"):
        return module  # its relative imports need its package
    if file.suffix != ".py" or not file.is_file() or "__file__" not in names:
        return None
    if module == "__main__" and not _MAIN_GUARD.search(file.read_bytes()):
        return None
    return os.path.relpath(file)


def _import_function(reference: str, flag: str) -> Any:
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise InputError(f"{flag} {reference}: give file.py:function or module:function")
    file = Path(os.path.expanduser(place)) if place.endswith(".py") else None  # noqa: PTH111
    if file and not file.is_file():
        raise InputError(f"{flag} {reference}: there is no file {place}")
    # It may import its neighbours. Last on the path, none of them stands in for a library.
    folder = file.resolve().parent if file else Path.cwd()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        with _fresh_neighbours(folder):
            names = runpy.run_path(str(file)) if file else vars(importlib.import_module(place))
    except (Exception, SystemExit) as error:  # it is the user's code
        raise InputError(f"{flag} {reference} cannot be loaded: {_cause(error)}") from error
    if not callable(names.get(name)):
        raise InputError(f"{flag} {reference}: {place} has no function {name}")
    return names[name]


@contextmanager
def _fresh_neighbours(folder: Path) -> Iterator[None]:
    """A long-lived process, such as a notebook's, would keep a helper as it was before an edit."""
    for name in _neighbours:
        sys.modules.pop(name, None)
    _neighbours.clear()
    before = set(sys.modules)
    # Python takes a cached module for current if its file has the same size and second.
    wrote_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_no_bytecode
        for name in sys.modules.keys() - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            top = str(folder / name.partition(".")[0])
            if file.endswith(".py") and file.startswith((f"{top}.py", f"{top}{os.sep}")):
                _neighbours.add(name)


def _definition(function: Any) -> Iterator[str]:
    """Texts that together tell one function from another."""
    if isinstance(function, functools.partial):
        bound = [*function.args, *function.keywords.values()]
        yield from _definition(function.func)
    elif inspect.isfunction(function):
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        bound = [*cells, function.__defaults__, function.__kwdefaults__]
        yield from _source(function)
        for wrapped in (cell for cell in cells if inspect.isfunction(cell)):
            yield from _source(wrapped)
    else:  # a method, or an object that can be called
        owner = getattr(function, "__self__", function)
        bound = list(getattr(owner, "__dict__", {}).values())
        method = getattr(function, "__func__", type(function).__call__)
        if inspect.isfunction(method):
            yield from _source(method)
    yield repr([value for value in bound if isinstance(value, _PLAIN_TYPES)])


def _source(function: Any) -> Iterator[str]:
    """Its whole file, since it may call others there, and its own text, which picks it out."""
    with suppress(OSError):
        yield Path(function.__code__.co_filename).read_text(errors="replace")
    try:
        yield inspect.getsource(function)
    except OSError:  # it was typed at a prompt
        yield marshal.dumps(function.__code__).hex()


def _cause(error: BaseException) -> str:
    """The error, with the user's last line that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if frame.filename != __file__ and "<frozen" not in frame[0]]
    where = f" ({Path(users[-1].filename).name}, line {users[-1].lineno})" if users else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"
