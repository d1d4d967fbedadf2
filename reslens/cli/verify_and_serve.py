"""`reslens verify` and `reslens serve`"""

from contextlib import ExitStack, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Exit, Option

from reslens.cli.launch import resumable_progress
from reslens.cli.signature import Db, Json, with_options
from reslens.core.errors import InputError, ReslensError
from reslens.core.options import (
    VERIFIER_OPTIONS,
    DataOptions,
    Naming,
    Options,
    Resources,
    flag,
    names_of,
)
from reslens.core.terminal import note, say, say_json

if TYPE_CHECKING:
    from reslens.tasks.detector.detector import Detector

_SERVING_OPTIONS = ("workers", "gpus_per_replica", "gpu_memory")
_DATASET_OPTIONS = [
    name
    for name in names_of(Naming, DataOptions, Resources)
    if name not in (*VERIFIER_OPTIONS, "encoding", "verbose", "text_column", "choices_column")
]
_TOO_MANY_FLAGGED = 3  # the exit code

ChosenDetector = Annotated[
    str | None,
    Option(metavar="FILE|ready", help="From `reslens calibrate`. Default: ready, for English."),
]


class _Checked(NamedTuple):
    """What --max-flagged decides by."""

    flagged: int
    unchecked: int = 0


@with_options(*VERIFIER_OPTIONS, "encoding", "verbose", *_DATASET_OPTIONS)
def verify(
    options: Options,
    dataset: Annotated[
        str | None,
        Option(metavar="FILE", help="A log of answers with their contexts, to check as a run."),
    ] = None,
    response: Annotated[str | None, Option(metavar="TEXT", help="Or one answer to check.")] = None,
    context: Annotated[
        Path | None,
        Option(metavar="FILE", help="What it should rest on: text, or passages in a .json file."),
    ] = None,
    question: Annotated[str | None, Option(metavar="TEXT", help="What was asked.")] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME=TEXT", help="Another column that the detector's template names."),
    ] = None,
    detector: ChosenDetector = None,
    max_flagged: Annotated[
        int | None, Option(metavar="N", min=0, help="Exit with 3 if more answers are flagged.")
    ] = None,
    format: Annotated[str, Option(metavar="text|markdown")] = "text",
    db: Db = None,
    json: Json = False,
) -> None:
    """Check answers against their contexts, sentence by sentence."""
    if (dataset is None) == (response is None):
        raise InputError("give either --dataset, or one answer with --response")
    if format not in ("text", "markdown"):
        raise InputError(f"--format {format:.60} is neither text nor markdown")
    if json and format != "text":
        raise InputError("give --json or --format markdown, not both")
    if dataset is None:
        given = {flag(name): value for name, value in options.changed(*_DATASET_OPTIONS).items()}
        _refuse_given(given | {"--db": db}, "goes with --dataset, not with one answer")
    else:
        given = {"--context": context, "--question": question, "--column": column}
        _refuse_given(given, "goes with --response; name a file's columns as in --context-column")

    from reslens.tasks.data.formats.open_table import read_context
    from reslens.workflows.service.verifier import load_detector

    fitted = load_detector(detector)
    if max_flagged is not None and fitted.threshold is None:
        raise InputError("--max-flagged needs a detector with a threshold; this one flags nothing")
    format = "json" if json else format
    if dataset is None:
        passages = read_context(context, options.encoding) if context else None
        row = _row(column or [], {"response": response, "context": passages, "question": question})
        checked = _verify_answer(row, fitted, options, format)
    else:
        checked = _verify_dataset(dataset, detector or "ready", options, db, format)
    if max_flagged is not None:
        _apply_limit(checked, max_flagged)


def _refuse_given(values: dict[str, Any], cause: str) -> None:
    for name, value in values.items():
        if value is not None:
            raise InputError(f"{name} {cause}")


def _row(cells: list[str], row: dict[str, Any]) -> dict[str, Any]:
    for cell in cells:
        name, equals, text = cell.partition("=")
        if not equals:
            raise InputError(f"--column {cell:.60}: give NAME=TEXT")
        row.setdefault(name, text)
    return row


def _verify_answer(
    row: dict[str, Any], detector: "Detector", options: Options, format: str
) -> _Checked:
    from reslens.cli.verify_output import answer_as_markdown, answer_as_text
    from reslens.workflows.service.verifier import Verifier, example_to_verify

    example_to_verify(detector, row)  # refuses before the model loads
    (verification,) = Verifier(detector, **options.changed(*VERIFIER_OPTIONS)).outcomes([row])
    if isinstance(verification, InputError):
        raise verification
    if format == "json":
        say_json(asdict(verification))
    elif format == "markdown":
        say(answer_as_markdown(verification))
    else:
        say(answer_as_text(row["response"], verification))
    return _Checked(flagged=int(bool(verification.flagged)))


def _verify_dataset(
    dataset: str, detector: str, options: Options, db: Path | None, format: str
) -> _Checked:
    from reslens.cli.summary import as_json
    from reslens.cli.verify_output import file_as_markdown, file_as_text
    from reslens.workflows.run.verify_dataset import unchecked_answers, verify_dataset

    with resumable_progress() as progress:
        result, flags = verify_dataset(dataset, detector, options, db, progress)
    if format == "json":
        say_json(as_json(result) | asdict(flags))
    else:
        say((file_as_markdown if format == "markdown" else file_as_text)(result, flags))
    if not flags.checked:
        raise ReslensError("no answer could be checked")
    return _Checked(flags.flagged or 0, unchecked_answers(result))


def _apply_limit(checked: _Checked, limit: int) -> None:
    """An answer that could not be checked does not pass for that."""
    if checked.flagged > limit:
        note(f"{checked.flagged:,} flagged, which is more than --max-flagged {limit}")
        raise Exit(_TOO_MANY_FLAGGED)
    if checked.flagged + checked.unchecked > limit:
        raise ReslensError(
            f"{checked.flagged:,} flagged and {checked.unchecked:,} not checked, which together "
            f"are more than --max-flagged {limit}"
        )


@with_options(*VERIFIER_OPTIONS, *_SERVING_OPTIONS, "address", "verbose")
def serve(
    options: Options,
    detector: ChosenDetector = None,
    host: Annotated[
        str, Option(metavar="H", help="Any but loopback needs a key in $RESLENS_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
) -> None:
    """Check answers over HTTP, here or with --address on Ray Serve."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("`reslens serve` needs the extra `serve`: pip install 'reslens[serve]'")
    if not options.address and (unused := options.changed(*_SERVING_OPTIONS)):
        raise InputError(f"{flag(min(unused))} goes with --address")
    from reslens.workflows.service.application import (
        QUEUE,
        api_key,
        listen,
        make_application,
        reserve,
    )
    from reslens.workflows.service.batching import Batcher, trial_row
    from reslens.workflows.service.verifier import Verifier, load_detector

    fitted, key = load_detector(detector), api_key()
    with suppress(KeyboardInterrupt), ExitStack() as running:  # SIGTERM raises it too
        reserved = running.enter_context(reserve(host, port))
        note(f"loading {fitted.model if fitted.reads_model else 'the entailment model'}")
        if options.address:
            from reslens.workflows.cluster.serving import on_ray_serve

            served = running.enter_context(on_ray_serve(fitted, options))
            application = make_application(served, key, QUEUE * served.most_replicas)
        else:
            verifier = Verifier(fitted, **options.changed(*VERIFIER_OPTIONS))
            application = make_application(Batcher(verifier.outcomes, trial_row(fitted)), key)
        listen(application, reserved, note)
