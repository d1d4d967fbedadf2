"""The errors that reslens raises on purpose. Anything else is a bug and keeps its traceback."""

import sys


class ReslensError(Exception):
    """The work failed, for a reason that the message gives. The command line exits with 1."""

    exit_code = 1


class InputError(ReslensError):
    """A model, file, option or query cannot be used as given. The command line exits with 2."""

    exit_code = 2


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise InputError("reslens does not run on Windows itself; use it inside WSL 2")


def rate_limit(name: str, error: BaseException | None) -> ReslensError | None:
    """Libraries wrap the hub's 429 in errors that blame the connection or the name."""
    while error and getattr(getattr(error, "response", None), "status_code", None) != 429:
        error = error.__cause__ or error.__context__
    advice = "wait some minutes, or run `hf auth login`"
    return ReslensError(f"{name}: the hub's rate limit is reached; {advice}") if error else None


def first_line(error: BaseException) -> str:
    """Another library's error, cut to what fits into one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
