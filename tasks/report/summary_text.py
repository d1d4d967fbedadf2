"""A run's summary as labelled lines, for the terminal and for a notebook."""

import re
import textwrap
from collections.abc import Mapping

from reslens.core.escaping import visible
from reslens.storage.run_summary import Auc, Evaluation, RunSummary, SentenceSummary, Verdict

_NO_VERDICTS = (
    "None is judged, as that takes labels or a --detector. `reslens verify` checks answers against "
    "their contexts."
)
_NEXT_LINE = "\n" + " " * 12  # under the text of a labelled line
# Of a verdict that lacks labels, as `lack_of_labels` words it.
_SUBJECT = re.compile(r"(?<= the ).+?(?=( add anything)?: )")


def labelled(lines: dict[str, str]) -> str:
    return "\n".join(f"  {label:<9} {text}" for label, text in lines.items())


def wrapped(text: str) -> str:
    return _NEXT_LINE.join(textwrap.wrap(text, 86, break_on_hyphens=False))


def skip_lines(counts: dict[str, int]) -> dict[str, str]:
    reasons = "; ".join(f"{why} ({n:,})" for why, n in counts.items())
    return {"skipped": wrapped(reasons)} if reasons else {}


def run_lines(summary: RunSummary) -> dict[str, str]:
    lines = {"examples": f"{summary.scored:,} scored, {summary.skipped:,} skipped"}
    lines |= skip_lines(summary.skip_reasons)
    if writer := summary.written_by:
        lines["writer"] = visible(f"{writer}, on the server; the model above read its replies")
    if summary.tokens is not None:
        lines["tokens"] = f"{summary.tokens:,} generated"
    if summary.unlabelled:
        lines["examples"] += f", {summary.unlabelled:,} without a label"
    if summary.cut_off or summary.empty:
        lines["replies"] = f"{summary.cut_off:,} cut off before their end"
        lines["replies"] += f", {summary.empty:,} empty"
    if summary.warnings:  # before the findings, which they may explain
        lines["warning"] = _NEXT_LINE.join(map(wrapped, summary.warnings))
    if summary.sentences:  # first, as on the page
        lines |= _sentence_lines(summary.sentences)
    if summary.n_labelled:
        lines |= _finding_lines(summary)
    lines |= _detector_lines(summary)
    return lines


def verdict_texts(summary: RunSummary) -> dict[str, str]:
    """Of the settling depth, the layers, the probe and attention, where the run has them."""
    settling = summary.settling
    verdicts = {"layers": summary.layers, "probe": summary.probe, "attention": summary.attention}
    verdicts["settling"] = settling.verdict if settling else None
    texts = lack_said_once(verdicts)
    if settling is None:
        return texts
    if "settling" in texts:
        del texts["settling"]
        return {"settling": settling.text} | texts
    return {"settling": settling.text.removesuffix(settling.verdict.text).rstrip()} | texts


def own_verdict(score: Evaluation) -> str:
    """On a user's score, less a first sentence on too few labels, which the layers' has too."""
    return score.verdict.partition(". ")[2] if score.outcome == "too_few" else score.verdict


def lack_said_once(verdicts: Mapping[str, Verdict | None]) -> dict[str, str]:
    """The texts of verdicts on the same units. The first that lacks labels speaks for all such."""
    texts = {name: verdict.text for name, verdict in verdicts.items() if verdict}
    subjects = {
        name: found[0]
        for name, verdict in verdicts.items()
        if verdict and verdict.outcome == "too_few" and (found := _SUBJECT.search(verdict.text))
    }
    if len(subjects) < 2:
        return texts
    first, *others = subjects
    *leading, last = subjects.values()
    texts[first] = _SUBJECT.sub(f"{', '.join(leading)} or {last}", texts[first], count=1)
    return {name: text for name, text in texts.items() if name not in others}


def _detector_lines(summary: RunSummary) -> dict[str, str]:
    lines = {}
    if summary.detector:
        lines["detector"] = summary.detector.message
    elif summary.flagged is not None:
        lines["detector"] = f"{summary.flagged:,} flagged"
    elif summary.detector_source:
        lines["detector"] = (
            "it has no threshold, so it gives probabilities of error and flags nothing"
        )
    if summary.detector_signals:
        *earlier, last = summary.detector_signals
        kept = ", ".join(earlier)
        lines["earlier"] = f"The views scores and metrics keep {kept} beside this one, {last}."
    if summary.detector_source and summary.detector_source.caveats:
        lines["but"] = "; ".join(summary.detector_source.caveats)
    return {label: wrapped(visible(text)) for label, text in lines.items()}


def _finding_lines(summary: RunSummary) -> dict[str, str]:
    lines = {"accuracy": f"{summary.accuracy:.3f} ({summary.n_correct:,} correct)"}
    if summary.spacing_note:
        lines["accuracy"] = wrapped(visible(f"{lines['accuracy']}. {summary.spacing_note}"))
    if summary.auc is None:
        lines["AUC"] = wrapped(f"none. {summary.auc_note}")
    else:
        caveat = f". {summary.interval_note}" if summary.interval_note else ""
        lines["AUC"] = wrapped(f"{auc_text(summary)}, by the final layer's cross-entropy{caveat}")
    lines |= {label: wrapped(text) for label, text in verdict_texts(summary).items()}
    if summary.early_exit and summary.early_exit.rule:
        lines["exit"] = wrapped(summary.early_exit.text)
    if summary.evaluated:
        lines["yours"] = _NEXT_LINE.join(
            wrapped(visible(f"{name}: AUC {auc_text(evaluation)}. {own_verdict(evaluation)}"))
            for name, evaluation in summary.evaluated.items()
        )
    audit = summary.audit
    lines["data"] = (
        f"{audit.groups:,} group{'s' * (audit.groups != 1)}, "
        f"{audit.duplicate_prompts:,} repeated prompt{'s' * (audit.duplicate_prompts != 1)}, "
        f"{audit.conflicting_prompts:,} with conflicting answers"
    )
    return lines


def _sentence_lines(sentences: SentenceSummary) -> dict[str, str]:
    parts = []
    if n_labelled := sentences.n_correct + sentences.n_wrong:
        parts.append(f"{sentences.n_wrong:,} of {n_labelled:,} are wrong.")
    scorer = scorer_in_words(sentences)
    if sentences.auc is not None:
        parts.append(f"AUC {auc_text(sentences)}, by {scorer}.")
    elif sentences.classifier:
        parts.append(f"Each has a probability of error, by {scorer}.")
    if sentences.flagged is not None:
        parts.append(f"{sentences.flagged:,} are flagged.")
    paragraphs = [" ".join(parts) or _NO_VERDICTS]
    paragraphs += lack_said_once(sentences.verdicts).values()
    return {"sentences": _NEXT_LINE.join(map(wrapped, paragraphs))}


def headline_signal(summary: RunSummary) -> str:
    """Whose AUC a list of runs shows."""
    return "detector" if summary.detector else "final layer"


def scorer_in_words(sentences: SentenceSummary) -> str:
    if sentences.classifier is None:
        return "the final layer's cross-entropy"
    return "the detector" if sentences.classifier == "detector" else "the best classifier"


def auc_text(ranked: Auc, label: str = "95% interval ") -> str:
    if ranked.auc is None:
        return "none"
    if ranked.auc_low is None:
        return f"{ranked.auc:.4f}"
    return f"{ranked.auc:.4f} ({label}{ranked.auc_low:.3f} to {ranked.auc_high:.3f})"
