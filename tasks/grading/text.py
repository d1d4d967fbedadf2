"""`--match text`: whether a reply holds an answer's words, whole and in a row."""

import re
import unicodedata
from functools import lru_cache

from reslens.tasks.grading.numbers import HANGUL, UNSPACED, Number, normalised, pieces

__all__ = ["UNSPACED", "Word", "content_words", "holds"]

Word = str | Number

_ARTICLES = {"a", "an", "the"}
# Marks that a writer may leave out. Those of Indic scripts, Thai and kana spell other words.
_ACCENTS = re.compile("[\u0300-\u0337\u0339-\u036f\u05b0-\u05bc\u064b-\u0652]")
_UNMARKED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_EMPHASIS = re.compile(r"(?<![\w*])(\*+)(?=\S)([^*\n]+)\1")
# U.S., Spider-Man and F-16. A script without spaces has none before a negative number either.
_JOINT = re.compile(rf"(?<=[^\W\d_])(?!(?<=[{UNSPACED}{HANGUL}])[-.]\d)[-'’.&/_·](?=\w)")
_UNIT_LETTER = re.compile(r"(?:(?<=\d)|(?<=°) ?)[A-Za-z]\b")  # 3D, 100°C
# The sign that ends C#, C++, B♭, A* or the blood group O- is part of its word.
_SIGNED = re.compile(r"(\b[^\W\d_]\w*[#+♯♭]+|\b[a-z]\*|\b(?:ab|[a-fo])-)(?=[^\w*-])")
_WORD = re.compile(rf"[{UNSPACED}]|[{HANGUL}]+|[^\s{UNSPACED}{HANGUL}]+")
# An "a" is the letter where no noun can follow it, or where it is a capital inside a sentence.
_LETTER_A = re.compile(
    r"""(?<![\w'’]) [Aa] \b (?! \ + ["'“‘$€£*]* (?! (?:is|was|and|or|as|because|since|seems|would
        |major|minor|flat|sharp|positive|negative)\b (?!-) ) \w )
    | (?<= [\w,=]\ ) A \b""",
    re.VERBOSE,
)
# Korean writes a noun's particles and its copula in one word with it.
_PARTICLES = re.compile(
    "(?:입니다|입니까|이에요|예요|이었|였|습니다|어요|에서|에게|으로|부터|까지|보다|처럼|라고|라는"
    "|한테|께서|인데|네요|지요|랍니다|[은는이가을를의에로와과도만다야요며고랑죠임나]){0,4}"
)


def holds(reply: str, answer: str) -> bool:
    if reply.strip() == answer.strip():
        return bool(answer.strip())
    reply, answer = _plain(reply), _plain(answer)
    if not any(char.isalnum() for char in answer):
        return _holds_signs(reply, answer)
    answer_words = _words(answer, joined=True)
    only_word = answer_words[0] if len(answer_words) == 1 else None
    if only_word in _ARTICLES:
        return _holds_article(reply, answer)
    if isinstance(only_word, str) and len(only_word) == 1:
        # A letter. Split at its apostrophe, "I'd" would hold a D.
        return _in_a_row(_UNIT_LETTER.sub("", reply), answer, joined=True)
    return _in_a_row(reply, answer, joined=True) or _in_a_row(reply, answer, joined=False)


def content_words(text: str) -> tuple[Word, ...]:
    """Its words and numbers, without articles. A last "a" may be the letter, and stays."""
    words = _words(_plain(text), joined=True)
    kept = [word for word in words[:-1] if word not in _ARTICLES]
    return (*kept, *words[-1:])


def _plain(text: str) -> str:
    return _EMPHASIS.sub(r"\2", normalised(text))


def _holds_article(reply: str, answer: str) -> bool:
    """The answer is "a", "an" or "the": the letter A, or a word that opens or ends the reply."""
    (article,) = _words(answer, joined=True)
    reply_words = _words(reply, joined=True)
    if article not in reply_words:
        return False
    if article == "a" and _LETTER_A.search(reply):
        return True
    return "A" not in answer and article in (reply_words[0], reply_words[-1])


def _in_a_row(reply: str, answer: str, joined: bool) -> bool:
    answer_words = _words(answer, joined)
    if not answer_words:
        return False
    ignored = _ARTICLES - {answer_words[-1]}  # no article ends a phrase
    if _has_letter_a(answer, reply):
        ignored -= {"a"}
    wanted = [word for word in answer_words if word not in ignored]
    said = [word for word in _words(reply, joined) if word not in ignored]
    for start in range(len(said) - len(wanted) + 1):
        if all(map(_is_word, said[start : start + len(wanted)], wanted)):
            return True
    return False


def _has_letter_a(answer: str, reply: str) -> bool:
    """That of "A string" could be an article, but not where the reply says "E string"."""
    opening = re.match(r"\s*A (\w+)", answer)
    if opening:
        with_another_letter = rf"(?<![\w'’°])[B-HJ-Z] (?i:{opening[1]})\b"
        if re.search(with_another_letter, reply):
            return True
    return bool(_LETTER_A.search(answer))


def _is_word(said: Word, wanted: Word) -> bool:
    if isinstance(said, Number) and isinstance(wanted, Number):
        units_conflict = said.unit and wanted.unit and said.unit != wanted.unit
        return said.value == wanted.value and not units_conflict
    if isinstance(said, Number) or isinstance(wanted, Number):
        return False
    return said.startswith(wanted) and bool(_PARTICLES.fullmatch(said, len(wanted)))


def _holds_signs(reply: str, answer: str) -> bool:
    """An answer such as `] )` must stand free of words, and of further signs."""
    signs = r"\s*".join(map(re.escape, "".join(answer.split())))
    quoted = rf"[\"'`“‘]?{signs}[\"'`”’]?"
    return bool(signs and re.search(rf"(^|\w[:,.]?\s)\s*{quoted}[.,!]? *($|\w|\n)", reply))


@lru_cache(4096)  # a reply meets each accepted answer
def _words(text: str, joined: bool) -> tuple[Word, ...]:
    """Words, numbers and symbols. Punctuation parts words, or inside a `joined` one is dropped."""
    text = text.casefold() + " "  # `_SIGNED` looks at what follows a word
    text = _ACCENTS.sub("", unicodedata.normalize("NFD", text))
    text = unicodedata.normalize("NFC", text).translate(_UNMARKED).replace(" & ", " and ")
    words: list[Word] = []
    for piece in pieces(_JOINT.sub("", text) if joined else text):
        if isinstance(piece, Number):
            words.append(piece)
        else:
            words += _words_between_numbers(piece)
    return tuple(words)


def _words_between_numbers(text: str) -> list[str]:
    words = []
    end = 0
    for signed in _SIGNED.finditer(text):
        words += _WORD.findall(_spaced(text[end : signed.start()]))
        words.append(signed[0].replace("♯", "#"))
        end = signed.end()
    return words + _WORD.findall(_spaced(text[end:]))


def _spaced(text: str) -> str:
    """Punctuation becomes a space, and a symbol such as + or < a word of its own."""
    spaced = []
    for char in text:
        category = unicodedata.category(char)
        if category.startswith("P") or char in "`´":
            spaced.append(" ")
        elif category.startswith("S"):
            spaced.append(f" {char} ")
        else:
            spaced.append(char)
    return "".join(spaced)
