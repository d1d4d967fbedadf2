"""LaTeX, in which many models write their answers. It is respelled here, and never evaluated."""

import re
from typing import NamedTuple

# What is no number, but holds some, is put between these so that it is read as one thing.
FORMULA_OPENS, FORMULA_CLOSES = "⟦", "⟧"

_MAX_DEPTH = 20  # of commands inside commands, beyond which they stay as they are written
_GROUP_LENGTH = 2000  # so that many unclosed braces do not take quadratic time
_BRACE = re.compile(r"\\.|[{}]")  # an escaped brace is matched whole, and so not counted
_ARGUMENT = re.compile(r"\s*(\\[a-zA-Z]+|[^\s}$\\])")
_COMMAND = re.compile(
    r"""\\ (?: (?P<fraction> [dtc]?frac ) | (?P<binomial> [dt]?binom ) | (?P<root> sqrt )
             | (?P<style> text(?:bf|it|rm|normal)? | math(?:bf|it|rm) | mbox | boldsymbol ) )
    (?![a-zA-Z]) (?: \[ (?P<degree> \w{1,9} ) \] )?""",
    re.VERBOSE,
)
_NUMERIC = re.compile(r"-?[\d.,√π]+")
_ONE_TERM = re.compile(r"-?[\w.√]+")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BARE_BOX_CONTENT = re.compile(r"[^\s${}][^\s$]*")  # as in `$\boxed 17$`
# GSM8K's `#### 18`, perhaps with a unit. `#### Step 2` and `#### 2. Add` are Markdown headings.
_HASHED_ANSWER = re.compile(
    r"(?<!#)#### *([-−$€£*\\]*\.?\d(?:[\d,./]*\d)?)[%*$]*(?: [a-z]+){0,2}[.*]*[ \r]*$", re.MULTILINE
)


class _Argument(NamedTuple):
    text: str
    end: int


def marked_answer(text: str) -> str | None:
    """What the last box holds, or else what follows the last `####`."""
    for box in reversed(list(_BOX.finditer(text))):
        content = _box_content(text, box.end())
        if content.strip():  # an empty box repeats the instruction to use one
            return content
    hashed: list[str] = _HASHED_ANSWER.findall(text)
    return hashed[-1] if hashed else None


def without_commands(text: str, depth: int = 0) -> str:
    r"""`\frac34` becomes 3/4, `\sqrt{5}` √5, `\text{cm}` cm, and `\frac{x}{4}` a formula."""
    if depth > _MAX_DEPTH:
        return text
    parts = []
    position = 0
    for command in _COMMAND.finditer(text):
        if command.start() < position:  # it was inside the arguments of the one before
            continue
        count = 2 if command["fraction"] or command["binomial"] else 1
        arguments = _arguments(text, command.end(), count)
        if not arguments:
            continue
        texts = [without_commands(argument.text, depth + 1) for argument in arguments]
        parts += [text[position : command.start()], _respelled(command, texts)]
        position = arguments[-1].end
    return "".join(parts) + text[position:]


def _box_content(text: str, start: int) -> str:
    if text.startswith("{", start):
        group = _group(text, start)
        return group.text if group else ""
    bare = _BARE_BOX_CONTENT.match(text, start)
    return bare[0] if bare else ""


def _group(text: str, start: int) -> _Argument | None:
    """What the brace at `start` encloses. None if it is never closed."""
    depth = 0
    for brace in _BRACE.finditer(text, start, start + _GROUP_LENGTH):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return _Argument(text[start + 1 : brace.start()], brace.end())
    return None


def _arguments(text: str, start: int, count: int) -> list[_Argument]:
    """Each is a group in braces, a command or one character. Empty if any is missing."""
    arguments = []
    for _ in range(count):
        token = _ARGUMENT.match(text, start)
        if token is None:
            return []
        if token[1] == "{":
            argument = _group(text, token.start(1))
        else:
            argument = _Argument(token[1], token.end())
        if argument is None:
            return []
        arguments.append(argument)
        start = argument.end
    return arguments


def _respelled(command: re.Match[str], arguments: list[str]) -> str:
    if command["style"]:
        return arguments[0]
    terms = [_compact(argument) for argument in arguments]
    are_numbers = all(_NUMERIC.fullmatch(term) for term in terms)
    if command["binomial"]:
        return _formula(f"binom({terms[0]},{terms[1]})")
    if command["root"]:
        if command["degree"]:
            return _formula(f"root({command['degree']},{terms[0]})")
        if are_numbers and not terms[0].startswith("-"):
            return f"√{terms[0]}"
        return _formula(f"√{_bracketed(terms[0])}")
    over, under = terms
    if are_numbers and not under.startswith("-"):
        follows_digit = command.string[: command.start()][-1:].isdigit()  # a mixed number
        return f" {over}/{under}" if follows_digit else f"{over}/{under}"
    return _formula(f"{_bracketed(over)}/{_bracketed(under)}")


def _compact(term: str) -> str:
    return re.sub(rf"[\s{FORMULA_OPENS}{FORMULA_CLOSES}]", "", term)


def _bracketed(term: str) -> str:
    return term if _ONE_TERM.fullmatch(term) else f"({term})"


def _formula(text: str) -> str:
    return f"{FORMULA_OPENS}{text}{FORMULA_CLOSES}"
