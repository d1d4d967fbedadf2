"""A detector of unsupported sentences, fitted to a tiny model's run on made-up answers."""

import random
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import reslens
from tests.here import run_here
from tests.tiny import save_tiny

KNOWN = "quick brown fox lazy dog cat mat cloud silver lining stitch river city people"
NOVEL = "zebra violin quartz jungle"
TEMPLATE = "Text: {passages}\nOn {topic}: {question}\nAnswer:"
COLUMNS = {
    "prompt_column": "question",
    "context_column": "passages",
    "response_column": "response",
}
_FOLDER = TemporaryDirectory(prefix="reslens-detector-")


def marked_rows(n_contexts, seed=0):
    """A wrong sentence ends in a word that no context has."""
    generator, rows = random.Random(seed), []

    def sentence(words):
        return " ".join(words).capitalize() + "."

    for _ in range(n_contexts):
        facts = [generator.sample(KNOWN.split(), 4) for _ in range(3)]
        for _ in range(2):
            response, spans = "", []
            for words in generator.sample(facts, 2):
                is_wrong = generator.random() < 0.3
                text = sentence(
                    [*words[:3], generator.choice(NOVEL.split())] if is_wrong else words
                )
                if is_wrong:
                    spans.append([len(response), len(response) + len(text)])
                response += text + " "
            row = {"passages": list(map(sentence, facts)), "question": "what is it?"}
            rows.append(row | {"topic": facts[0][0], "response": response.strip(), "spans": spans})
    return rows


def request_of(row):
    return {"response": row["response"], "context": row["passages"], "question": row["question"]}


@cache
def fitted():
    """The `model` folder and the `detector` file, made once in each process."""
    folder = Path(_FOLDER.name)
    model, detector = save_tiny(folder / "model"), folder / "detector.json"
    options = COLUMNS | {"spans_column": "spans", "template": TEMPLATE, "lens_layers": "final"}
    run = run_here(model, marked_rows(40), folder / "fit.duckdb", **options)
    reslens.calibrate(run, out=detector, threshold=0.5)
    return SimpleNamespace(model=model, detector=detector)
