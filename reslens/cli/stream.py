"""A generation on the terminal, each token shaded by its final layer's cross-entropy."""

from typing import Any

import pyarrow as pa
from rich.console import Console
from rich.text import Text

from reslens.cli.summary import as_json, place_lines
from reslens.core.escaping import visible
from reslens.core.terminal import note, say_json
from reslens.lens import Generation
from reslens.storage.records import StoredRun
from reslens.tasks.report.palette import LEGEND, shade
from reslens.tasks.report.summary_text import labelled
from reslens.workflows.job.job import Job
from reslens.workflows.job.run_result import RunResult

_LISTED = 8


class TokenStream:
    """Without colour the text stays plain, and the least certain tokens are listed after it."""

    def __init__(self, prompt: str) -> None:
        self._console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        self._coloured = self._console.color_system is not None and not self._console.no_color
        self._opening = prompt.rstrip(" \t")
        self._shown = 0
        self._unfinished = 0.0  # the score so far of an unfinished character

    def begin(self, job: Job, end_tokens: set[int]) -> None:
        if job.options.chat:
            self._opening += "\n"
        self._hidden = end_tokens if job.method.new_tokens else set()
        self._turn_ends = job.method.decoding.form.turn_ends if job.method.new_tokens else ()

    def show(self, tokens: pa.Table) -> None:
        line = Text(visible(self._opening, keep="\n\t"))
        self._opening = ""
        for row in tokens.to_pylist():
            self._shown += 1
            score = row["cross_entropy"] + self._unfinished
            self._unfinished = 0.0 if row["token"] else score
            if row["token_id"] not in self._hidden and row["token"] not in self._turn_ends:
                style = _style(score) if self._coloured else None
                line.append(visible(row["token"], keep="\n\t"), style)
        if self._coloured:
            self._console.print(line, end="")
        else:
            print(line.plain, end="", flush=True)

    def finish(self, run: StoredRun) -> None:
        tokens = run.rows.tokens
        self.show(tokens[self._shown :])
        print(flush=True)
        rows = tokens.to_pylist()
        if self._coloured:
            legend = Text("\nprobability: ")
            for label, value in LEGEND:
                legend.append(f" {label} ", _style(value))
            self._console.print(legend)
        else:
            unsure = sorted(rows, key=lambda row: -row["cross_entropy"])[:_LISTED]
            note("\nleast certain, with cross-entropy in nats: " + _listed(unsure))


def show_generation(result: RunResult, run: StoredRun, stream: TokenStream | None) -> None:
    """The end of a stream, or without one the whole as JSON."""
    generation = Generation(run)
    if stream:
        stream.finish(run)
        seed = {} if generation.seed is None else {"seed": str(generation.seed)}
        note(labelled({"run": result.run_id} | seed | place_lines(result)))
        return
    written = {
        "prompt": run.rows.predictions["prompt"][0].as_py(),
        "text": generation.text,
        "seed": generation.seed,
        "thinking": generation.thinking,
        "tokens": generation.tokens.to_pylist(),
    }
    say_json(as_json(result) | written)


def _listed(rows: list[dict[str, Any]]) -> str:
    return ", ".join(f"{row['token']!r} {row['cross_entropy']:.2f}" for row in rows if row["token"])


def _style(score: float) -> str:
    background, foreground = shade(score)
    return f"{foreground} on {background}"
