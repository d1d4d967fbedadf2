"""`reslens verify` and `reslens serve`"""

from contextlib import ExitStack, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from reslens.cli.signature import Json, with_options
from reslens.core.errors import InputError
from reslens.core.options import VERIFIER_OPTIONS, Options, flag
from reslens.core.terminal import note, say, say_json

if TYPE_CHECKING:
    from reslens.workflows.service.verifier import Verification

_SERVING_OPTIONS = ("workers", "gpus_per_replica", "gpu_memory")

ChosenDetector = Annotated[
    Path | None,
    Option(metavar="FILE", help="From `reslens calibrate`. Default: the ready one, for English."),
]


@with_options(*VERIFIER_OPTIONS, "encoding")
def verify(
    options: Options,
    response: Annotated[str, Option(metavar="TEXT", help="The answer to check.")],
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
    json: Json = False,
) -> None:
    """Check one answer, and mark its doubtful sentences."""
    from reslens.tasks.data.formats.open_table import read_context
    from reslens.workflows.service.verifier import Verifier, example_to_verify, load_detector

    fitted = load_detector(detector)
    passages = read_context(context, options.encoding) if context else None
    row: dict[str, Any] = {"response": response, "context": passages, "question": question}
    for cell in column or ():
        name, equals, text = cell.partition("=")
        if not equals:
            raise InputError(f"--column {cell:.60}: give NAME=TEXT")
        row.setdefault(name, text)
    example_to_verify(fitted, row)  # refuses before the model loads
    verifier = Verifier(fitted, **options.changed(*VERIFIER_OPTIONS))
    (verification,) = verifier.outcomes([row])
    if isinstance(verification, InputError):
        raise verification
    if json:
        say_json(asdict(verification))
    else:
        say(_described(response, verification))


def _described(response: str, verification: "Verification") -> str:
    """Without a threshold nothing is flagged, so sentences that are likelier wrong are marked."""
    doubtful = [
        sentence
        for sentence in verification.sentences
        if sentence.flagged or (sentence.flagged is None and sentence.error_probability > 0.5)
    ]
    marked, notes, end = "", [], 0
    for number, sentence in enumerate(doubtful, start=1):
        marked += f"{response[end : sentence.start]}>>{sentence.text}<< [{number}]"
        end = sentence.end
        notes.append(f"[{number}] error probability {sentence.error_probability:.2f}")
        if sentence.evidence:
            notes.append(f"    evidence: {' '.join(sentence.evidence.split())}")
    verdict = {True: "flagged", False: "not flagged", None: "the detector has no threshold"}
    notes.append(
        f"whole answer: error probability {verification.error_probability:.2f}, "
        f"{verdict[verification.flagged]}"
    )
    return "\n".join([(marked + response[end:]).strip(), "", *notes])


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
    from reslens.workflows.service.batching import Batcher
    from reslens.workflows.service.verifier import Verifier, load_detector

    fitted, key = load_detector(detector), api_key()
    with suppress(KeyboardInterrupt), ExitStack() as running:  # SIGTERM raises it too
        reserved = running.enter_context(reserve(host, port))
        note(f"loading {fitted.model}")
        if options.address:
            from reslens.workflows.cluster.serving import on_ray_serve

            served = running.enter_context(on_ray_serve(fitted, options))
            application = make_application(served, key, QUEUE * served.most_replicas)
        else:
            verifier = Verifier(fitted, **options.changed(*VERIFIER_OPTIONS))
            application = make_application(Batcher(verifier.outcomes), key)
        listen(application, reserved, note)
