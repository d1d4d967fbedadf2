"""The prompts that the benchmarks score."""

import random
from typing import Any

from huggingface_hub import hf_hub_download

from reslens.tasks.data.load import load_examples
from reslens.tasks.data.source import DataSource

MODEL = "openai-community/gpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
# Model-written; 8 shots in 82 tokens.
PREAMBLE = (
    "Finish each of the following sayings.\n"
    "A stitch in time saves nine.\n"
    "People who live in glass houses should not throw stones.\n"
    "The early bird catches the worm.\n"
    "Too many cooks spoil the broth.\n"
    "A rolling stone gathers no moss.\n"
    "You cannot judge a book by its cover.\n"
    "When in Rome, do as the Romans do.\n"
    "Every cloud has a silver lining.\n"
)


def idioms(tokenizer: Any) -> list[str]:
    """The 330 EPIE idioms whose last word is one token."""
    rows = load_examples(DataSource("epie")).table.to_pylist()
    return [row["prompt"] for row in rows if len(tokenizer.encode(" " + row["answers"][0])) == 1]


def sentences(count: int) -> list[dict[str, Any]]:
    """A seeded sample of EPIE's sentences."""
    rows = load_examples(DataSource("epie-sentences")).table.to_pylist()
    return random.Random(0).sample([row for row in rows if row["prompt"].strip()], count)


def fetch_weights() -> None:
    hf_hub_download(MODEL, "model.safetensors")
