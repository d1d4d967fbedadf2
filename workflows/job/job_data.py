"""A job's examples: from a data set, or as a program or a command line gives them."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.tasks.data.example import Data, Example, examples_table, group_of
from reslens.tasks.data.load import load_examples
from reslens.tasks.data.logs.conversations import read_conversation
from reslens.tasks.data.source import DataSource
from reslens.tasks.data.values import CellError
from reslens.tasks.methods.all_methods import choose_method


def load_data(
    kind: str,
    dataset: Any,
    options: Options,
    warn: Callable[[str], None],
    required_roles: tuple[str, ...] = (),
) -> Data:
    free_text = choose_method(kind, options).free_text
    source = DataSource.within(
        options, dataset=dataset, needs_answers=not free_text, required_roles=required_roles
    )
    loaded = load_examples(source)
    for warning in loaded.warnings:
        warn(warning)
    return loaded


def with_found_columns(options: Options, data: Data) -> Options:
    """Where a RAG log's columns were found by their names, the run's command names them."""
    found: dict[str, Any] = {f"{role}_column": name for role, name in data.columns.items()}
    unnamed = [name for name in found if getattr(options, name) is None]
    if options.text_column or not {"context_column", "response_column"}.intersection(unnamed):
        return options
    return replace(options, **{name: found[name] for name in unnamed})


def with_rule_for_answers(options: Options, data: Data) -> Options:
    """A worked solution is graded by its result, unless something else decides what is correct."""
    is_decided = options.match or options.grader or options.choices_column or data.has_labels
    return options if is_decided else replace(options, match=data.match)


def example_of(prompt: Any) -> Example:
    """A text, or a conversation, whose closing assistant turn is a given response."""
    if isinstance(prompt, str):
        return Example(example_id=0, prompt=prompt)
    is_list = isinstance(prompt, list | tuple)
    if not is_list or not all(isinstance(turn, Mapping) for turn in prompt):
        raise InputError("a prompt must be a string, or a list of {role, content} messages")
    try:
        turns, response = read_conversation([dict(turn) for turn in prompt], "messages")
    except CellError as error:
        raise InputError(str(error)) from None
    question = next(turn["content"] for turn in reversed(turns) if turn["role"] == "user")
    messages = json.dumps(turns, ensure_ascii=False, separators=(",", ":"))
    return Example(example_id=0, prompt=question, messages=messages, response=response)


def given_data(examples: Sequence[Example]) -> Data:
    """Exactly as they are, but numbered and grouped."""
    numbered = (
        replace(example, example_id=index, group_id=group_of(example.prompt, example.messages))
        for index, example in enumerate(examples)
    )
    try:
        return Data("prompt", examples_table(numbered), "")
    except (UnicodeEncodeError, pa.ArrowException) as error:
        raise InputError("prompts and answers must be strings of valid Unicode") from error


def one_prompt(prompt: str, messages: str | None = None) -> Data:
    digest = hashlib.sha256((messages or prompt).encode(errors="replace")).hexdigest()
    data = given_data([Example(example_id=0, prompt=prompt, messages=messages)])
    return replace(data, digest=digest, typed_prompt=prompt)
