"""What `verify` prints of one answer or of a file: as text, or as Markdown for a pull request."""

import textwrap

from reslens.cli.summary import place_lines
from reslens.core.escaping import markdown_table, markdown_text
from reslens.storage.run_summary import RunSummary
from reslens.tasks.report.flags import Doubted, Flags, is_doubted
from reslens.tasks.report.summary_text import labelled, wrapped
from reslens.tasks.report.wording import counted, excerpt, last_part
from reslens.workflows.job.run_result import RunResult
from reslens.workflows.service.verifier import CheckedSentence, Verification

_QUESTION_CHARACTERS = 150
_NO_EVIDENCE = "nothing in the context has its key words"


def answer_as_text(response: str, verification: Verification) -> str:
    marked, notes, end = "", [], 0
    for number, sentence in enumerate(_doubted(verification), start=1):
        marked += f"{response[end : sentence.start]}>>{sentence.text}<< [{number}]"
        end = sentence.end
        notes.append(f"[{number}] {_judgement(sentence)}")
        if evidence := _evidence(sentence):
            notes.append(f"    evidence: {evidence}")
    notes += _thought_notes(verification)
    probability = verification.error_probability
    notes.append(f"whole answer: error probability {probability:.2f}, {_verdict(verification)}")
    return "\n".join([(marked + response[end:]).strip(), "", *notes])


def answer_as_markdown(verification: Verification) -> str:
    probability = verification.error_probability
    blocks = [f"**{_verdict(verification).capitalize()}:** error probability {probability:.2f}."]
    if doubted := _doubted(verification):
        header = ["status", "error probability", "sentence", "evidence"]
        blocks.append(markdown_table(header, [_cells(sentence) for sentence in doubted]))
    return "\n\n".join([*blocks, *map(markdown_text, _thought_notes(verification))])


def file_as_text(result: RunResult, flags: Flags) -> str:
    state = ", complete already" if result.reused else ""
    lines = [f"{flags.headline} (run {result.run_id}{state})."]
    for paragraph in (*flags.findings, *_caveats(result)):
        lines += textwrap.wrap(paragraph, 100)
    blocks = ["\n".join(lines)]
    if flags.worst:
        blocks.append(f"{flags.heading_of_worst} (examples count from 0):")
    for one in flags.worst:
        texts = {
            "question": _on_one_line(one.question, _QUESTION_CHARACTERS),
            "answer" if one.sentence is None else "sentence": _on_one_line(one.text),
            "evidence": _evidence(one),
        }
        filled = {label: wrapped(text) for label, text in texts.items() if text}
        blocks.append(f"example {one.example_id}: {_judgement(one)}\n{labelled(filled)}")
    return "\n\n".join([*blocks, labelled(place_lines(result))])


def file_as_markdown(result: RunResult, flags: Flags) -> str:
    """It names no folder, since it leaves this machine."""
    source = f"{markdown_text(last_part(result.dataset))}, run `{result.run_id}`"
    blocks = [f"**{flags.headline}** ({source})."]
    if findings := [*flags.findings, *_caveats(result)]:
        blocks.append("\n".join(f"- {markdown_text(finding)}" for finding in findings))
    if flags.worst:
        noun = "answer" if flags.worst[0].sentence is None else "sentence"
        header = ["example", "question", "status", "error probability", noun, "evidence"]
        rows = []
        for one in flags.worst:
            question = markdown_text(_on_one_line(one.question, _QUESTION_CHARACTERS))
            rows.append([str(one.example_id), question, *_cells(one)])
        blocks += [f"{flags.heading_of_worst}:", markdown_table(header, rows)]
    return "\n\n".join(blocks)


def _doubted(verification: Verification) -> list[CheckedSentence]:
    return [one for one in verification.sentences if is_doubted(one.flagged, one.error_probability)]


def _verdict(verification: Verification) -> str:
    verdicts = {True: "flagged", False: "not flagged", None: "the detector has no threshold"}
    return verdicts[verification.flagged]


def _thought_notes(verification: Verification) -> list[str]:
    if not verification.thinking:
        return []
    return [f"not checked, as it is a thought: {_on_one_line(verification.thinking)}"]


def _caveats(result: RunResult) -> list[str]:
    summary = RunSummary.from_json(result.summary)
    caveats = []
    if summary.skipped:
        reasons = "; ".join(f"{why} ({n:,})" for why, n in summary.skip_reasons.items())
        caveats.append(f"{counted(summary.skipped, 'more answer')} not checked: {reasons}.")
    if summary.detector_source:
        caveats += [f"But {caveat}." for caveat in summary.detector_source.caveats]
    return caveats


def _judgement(one: CheckedSentence | Doubted) -> str:
    probability = f"error probability {one.error_probability:.2f}"
    return f"{_status(one)}, {probability}" if one.status else probability


def _status(one: CheckedSentence | Doubted) -> str:
    return (one.status or "").replace("_", " ")


def _evidence(one: CheckedSentence | Doubted) -> str:
    """Only a sentence that was judged against a context has a status."""
    return _on_one_line(one.evidence or (_NO_EVIDENCE if one.status else ""))


def _cells(one: CheckedSentence | Doubted) -> list[str]:
    texts = (_on_one_line(one.text), _evidence(one))
    return [_status(one), f"{one.error_probability:.2f}", *map(markdown_text, texts)]


def _on_one_line(text: str, limit: int = 600) -> str:
    return excerpt(" ".join(text.split()), limit)
