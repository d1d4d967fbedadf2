"""The page of a run whose answers can be right or wrong."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reslens.storage.records import RunInfo, StoredRun
from reslens.tasks.analysis.last_analysis import answer_detections
from reslens.tasks.analysis.results import MEANINGS, Analysis
from reslens.tasks.analysis.slices import Slicing
from reslens.tasks.grading.graders import describe_grading
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.report.figures.exit_figure import count_exit_panels
from reslens.tasks.report.figures.layer_figures import count_layer_panels
from reslens.tasks.report.figures.signal_figures import MAX_USER_CURVES
from reslens.tasks.report.flags import flags_of
from reslens.tasks.report.pages.detector_facts import detector_facts
from reslens.tasks.report.pages.document import page
from reslens.tasks.report.pages.explanations import (
    describe_favourite_answer,
    describe_first_example,
)
from reslens.tasks.report.pages.listing import list_examples
from reslens.tasks.report.pages.sentence_listing import list_long_answers
from reslens.tasks.report.signal_metrics import auc_by_layer, ranked_signals
from reslens.tasks.report.summary_text import (
    lack_said_once,
    own_verdict,
    scorer_in_words,
    verdict_texts,
)
from reslens.tasks.report.wording import described

_LISTING_SCRIPTS = (
    *("long_text.js", "choosing.js", "chart.js", "layers.js"),
    *("example.js", "search.js", "listing.js"),
)
_SENTENCE_SCRIPTS = ("long_answer.js", "long_answers.js")


def run_page(
    run: StoredRun,
    analysis: Analysis,
    figures: Mapping[str, bytes],
    slicings: Sequence[Slicing] = (),
) -> bytes:
    predictions = run.rows.predictions
    n_with_tokens = len(analysis.examples.example_id)
    listing = list_examples(run, analysis) if n_with_tokens else None
    by_layer = auc_by_layer(analysis.metrics, "cross_entropy")
    scripts = list(_LISTING_SCRIPTS) if listing else []
    long_answers, flags, sentence_signals = None, None, []
    if analysis.sentences and listing:
        scripts += _SENTENCE_SCRIPTS
        long_answers = list_long_answers(run, analysis, analysis.sentences)
        flags = flags_of(run) if len(run.detections) else None
        sentence_signals = ranked_signals(analysis.sentences.results.metrics, analysis.n_layers)
    sentences = analysis.summary.sentences
    return page(
        "run.html",
        figures,
        scripts,
        info=replace(run.info, command=_commands(run.info, analysis, slicings)),
        summary=analysis.summary,
        verdicts=verdict_texts(analysis.summary),
        own_verdict=own_verdict,
        sentence_verdicts=lack_said_once(sentences.verdicts).values() if sentences else (),
        sentence_scorer=scorer_in_words(sentences) if sentences else None,
        first_example=describe_first_example(run),
        method=method_of(run.info).describe(run.info),
        grading=describe_grading(run.info),
        favourite_answer=describe_favourite_answer(run),
        detector=detector_facts(run, answer_detections(run)),
        n_with_tokens=n_with_tokens,
        has_long_answers=len(run.rows.tokens) > n_with_tokens,
        has_expected=predictions["expected"].null_count < len(predictions),
        n_layer_panels=count_layer_panels(analysis),
        n_exit_panels=count_exit_panels(analysis.exits) if analysis.exits else 0,
        misleading_layers=by_layer.layers[by_layer.high < 0.5].tolist(),
        signals=ranked_signals(analysis.metrics, analysis.n_layers),
        meanings=MEANINGS | {"control": f"a classifier on {analysis.control_reads}"},
        max_user_curves=MAX_USER_CURVES,
        listing=listing,
        slicings=[described(slicing) for slicing in slicings],
        long_answers=long_answers,
        flags=flags,
        sentence_signals=sentence_signals,
        only_read=method_of(run.info).reads_responses,
        inner_layers=analysis.inner_layers,
        skipped=run.rows.skipped,
    )


def _commands(info: RunInfo, analysis: Analysis, slicings: Sequence[Slicing]) -> str:
    """The run's own, and those that added to its page since. A file of scores is not recorded."""
    steps = []
    if any(not score.one_pass for score in analysis.summary.evaluated.values()):
        steps.append(["evaluate", info.run_id, "--scores", "FILE"])
    steps += [["report", info.run_id, "--by", slicing.column] for slicing in slicings]
    return "\n".join([info.command, *(shlex.join(["reslens", *step]) for step in steps)])
