"""Whether writing has a space between a text and what follows it."""

import re

from reslens.tasks.grading.text import UNSPACED

# A start that joins the text before it: white space, closing punctuation, "'s", Chinese.
_ATTACHED = re.compile(rf"\s|[,.;:!?)\]]+(\s|$)|['’]s\b|[{UNSPACED}]")
# An end that the next word joins: "(", an opening quote, "$" before its amount, "state-of-the-".
_OPEN_END = re.compile(
    rf"([\s{UNSPACED}\u3000-\u303f\uff01-\uff1f]|[(\[]|(^|[\s(\[])[\"'“‘„]"
    r"|(?<!\d)(?<!\d )[$€£¥]|\w[-/])\Z"
)
_OPEN_END_CHARACTERS = 3


def spaced_in_prose(text: str, ending: str) -> str:
    """`ending` as it would be written after `text`."""
    if ending.startswith(" "):
        return ending
    ending = ending.strip(" \t")
    if not ending or _ATTACHED.match(ending) or _OPEN_END.search(text[-_OPEN_END_CHARACTERS:]):
        return ending
    return " " + ending


def spaced_in_chat(gap: str, ending: str) -> str:
    """`ending` as the start of the assistant's turn, where the chat template writes `gap`."""
    ending = ending.strip(" \t")
    if not ending or _ATTACHED.match(ending):
        return ending
    return gap + ending
