"""The `reslens` command. Heavy libraries are imported by the commands that need them."""

import logging
import os
import signal
import sys
from collections import Counter
from typing import Annotated, Any

import typer

import reslens
from reslens.cli import check_device, comparing, launch, lenses, sql, stored_runs, verify_and_serve
from reslens.cli.help_sections import SectionedCommand, SectionedGroup
from reslens.core.errors import InputError, ReslensError, refuse_windows
from reslens.core.terminal import StandardErrorHandler, note

_COMMANDS = (
    launch.run,
    launch.generate,
    lenses.inspect,
    lenses.fit_lens,
    sql.sql,
    stored_runs.runs,
    stored_runs.report,
    stored_runs.grade,
    stored_runs.calibrate,
    verify_and_serve.verify,
    verify_and_serve.serve,
    comparing.evaluate,
    comparing.table,
    comparing.diff,
    stored_runs.export,
    stored_runs.merge,
    stored_runs.delete,
    check_device.check,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"reslens {reslens.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


class _Command(SectionedCommand):
    """Of an option that takes one value and is given several, only the last counts."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, in_order = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(in_order).items():
            value = values.get(str(parameter.name))
            if count > 1 and isinstance(value, str):
                flag = parameter.opts[0]
                note(f"warning: {flag} is given {count} times, and only {value!r} is used")
        return super().parse_args(ctx, args)


def make_app() -> typer.Typer:
    app = typer.Typer(
        cls=SectionedGroup,
        help="See when a language model is unsure, by reading its prediction after every layer.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_options)
    for command in _COMMANDS:
        # A query may begin with "-- a comment".
        settings = {"ignore_unknown_options": command is sql.sql}
        app.command(cls=_Command, context_settings=settings)(command)
    return app


app = make_app()


def main() -> None:
    logger = logging.getLogger("reslens")
    logger.addHandler(StandardErrorHandler())
    logger.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    for stream in (sys.stdout, sys.stderr):
        encoding = None if stream.isatty() else "utf-8"  # whatever the locale
        stream.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        refuse_windows()
        words = [_decoded(argument) for argument in sys.argv[1:]]
        app(words)
    except ReslensError as error:
        note(f"error: {error}")
        sys.exit(error.exit_code)


def _decoded(argument: str) -> str:
    """An ASCII locale hands UTF-8 over undecoded."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise InputError(f"the argument {argument!a} is not valid UTF-8") from None
