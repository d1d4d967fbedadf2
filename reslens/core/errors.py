"""The errors that reslens raises on purpose. Anything else is a bug and keeps its traceback."""


class ReslensError(Exception):
    """The work failed, for a reason that the message gives. The command line exits with 1."""

    exit_code = 1


class InputError(ReslensError):
    """A model, file, option or query cannot be used as given. The command line exits with 2."""

    exit_code = 2


def first_line(error: BaseException) -> str:
    """Another library's error, cut to what fits into one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
