"""Made-up runs of long answers with contexts, whose sentences have known structure."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import (
    EMBEDDINGS,
    LAYERS,
    PREDICTIONS,
    SENTENCE_ATTENTION,
    SENTENCE_STATES,
    SENTENCES,
    TOKENS,
    Rows,
    StoredRun,
    column_of,
    table_of,
)
from tests.synthetic import synthetic_run

WORDS = ["".join(parts) for parts in product(("ba", "ko", "mi", "ru", "ta", "zo", "fe"), repeat=3)]
WORDS_IN_SENTENCE = 6
SENTENCES_IN_CONTEXT = 4


def synthetic_context_run(
    n=120,
    n_layers=2,
    *,
    seed=0,
    sources=None,
    max_sentences=5,
    error_rate=0.2,
    word_signal=1.0,
    context_signal=0.7,
    attention_signal=1.5,
    heads=8,
    entailment_signal=None,
    states=(),
    state_signal=1.5,
    width=16,
    labels="spans",
    context=True,
    lens_layers="final",
    run_id="synthetic",
):
    """A run of `n` given answers to `sources` contexts, by default one for every four answers.

    An answer has 1 to `max_sentences` sentences, and a token is a word. A sentence is wrong with
    the probability `error_rate`. Being wrong raises the log-odds that each word is new by
    `word_signal`. Independently, and in standard deviations, it lowers the gain from the context
    by `context_signal` and the first of `heads` shares of attention by `attention_signal`, and
    raises the first number of each of `states` by `state_signal` and the log-odds of
    `non_entailment` by `entailment_signal`. With no `heads`, attention could not be read.

    `labels` is "spans", "answers" for labels of whole answers alone, or None. Runs that differ only
    in it hold the same sentences. Without a `context` or spans, an answer of one sentence has no
    row in `sentences`.
    """
    rng = np.random.default_rng(seed)
    n_sources = sources or max(n // 4, 1)
    source = np.arange(n) % n_sources
    passages = rng.integers(len(WORDS), size=(n_sources, SENTENCES_IN_CONTEXT, WORDS_IN_SENTENCE))
    answer = np.repeat(np.arange(n), rng.integers(1, max_sentences + 1, n))  # (sentence,)
    number = np.arange(len(answer)) - np.searchsorted(answer, answer)
    wrong = rng.random(len(answer)) < error_rate

    def noise(signal):
        return rng.normal(size=len(answer)) + signal * wrong

    shape = (len(answer), WORDS_IN_SENTENCE)
    copied = rng.integers(SENTENCES_IN_CONTEXT, size=len(answer))
    is_new = rng.logistic(size=shape) < (word_signal * wrong - 1.5)[:, None]
    words = np.where(is_new, rng.integers(len(WORDS), size=shape), passages[source[answer], copied])
    gain = rng.normal(size=shape) - noise(context_signal)[:, None] + 1
    shares = rng.normal(size=(len(answer), max(heads, 1)))
    shares[:, 0] = -noise(attention_signal)
    vectors = rng.normal(size=(len(answer), len(states), width))
    vectors[:, :, 0] += state_signal * wrong[:, None]
    non_entailment = _logistic(noise(entailment_signal or 0))

    contexts = [" ".join(map(_sentence, passage)) for passage in passages]
    length = len(_sentence(words[0]))  # of every sentence
    sentences = {
        "example_id": answer,
        "sentence": number,
        "start_char": number * (length + 1),
        "end_char": number * (length + 1) + length,
        "text": [_sentence(ids) for ids in words],
        "first_position": number * WORDS_IN_SENTENCE,
        "n_tokens": np.full(len(answer), WORDS_IN_SENTENCE),
    }
    if labels == "spans":
        sentences["correct"] = ~wrong
    if context:
        sentences["evidence"] = [_sentence(ids) for ids in passages[source[answer], copied]]
        sentences["evidence_start_char"] = copied * (length + 1)
        sentences["evidence_end_char"] = copied * (length + 1) + length
    if entailment_signal is not None:
        sentences["non_entailment"] = non_entailment
    sentences = _table(SENTENCES, sentences)

    # The final layer and the others tell nothing.
    plain = synthetic_run(words.size, n_layers, seed=seed, final_signal=0, layer_signal=0)
    tokens = _tokens(plain.rows.tokens, sentences, words, gain if context else None)
    layers = _layers(plain.rows.layers, tokens, n_layers, lens_layers)
    predictions = _predictions(sentences, tokens, wrong, source, labels, contexts, context)

    keys = [answer, number.astype(np.int32)]
    attention = pa.table([*keys, column_of(_logistic(shares))], schema=SENTENCE_ATTENTION)
    state_keys = [np.repeat(key, len(states)) for key in keys]
    state_layers = np.tile(np.array(states, np.int32), len(answer))
    state_column = column_of(vectors.reshape(-1, width))
    sentence_states = pa.table([*state_keys, state_layers, state_column], schema=SENTENCE_STATES)
    if not context and labels != "spans":
        is_long = pc.field("example_id").isin(answer[number > 0])
        sentences, sentence_states = sentences.filter(is_long), sentence_states.filter(is_long)
    token_ids = np.unique(words).astype(np.int32)
    embeddings = np.random.default_rng(0).normal(size=(len(WORDS), width))[token_ids]
    rows = Rows(
        predictions,
        tokens,
        layers,
        sentences=sentences,
        sentence_attention=attention if context and heads else SENTENCE_ATTENTION.empty_table(),
        sentence_states=sentence_states,
        embeddings=pa.table([token_ids, column_of(embeddings)], schema=EMBEDDINGS),
    )
    settings = plain.info.settings | {"method": "given", "match": "text"}
    settings |= {"lens_layers": "final"} if lens_layers == "final" else {}
    settings |= {"probe": True} if states else {}
    settings |= {} if labels else {"unlabelled": True}
    if entailment_signal is not None:
        settings |= {"entailment_model": "synthetic/entailment"}
    grading = "labels" if labels else None
    info = replace(plain.info, run_id=run_id, settings=settings, grading=grading, examples=n)
    return StoredRun(info, rows)


def _sentence(word_ids):
    return " ".join(WORDS[word] for word in word_ids).capitalize() + "."


def _logistic(log_odds):
    return 1 / (1 + np.exp(-log_odds))


def _table(schema, columns):
    """A missing column is null."""
    n_rows = len(columns["example_id"])
    arrays = [columns.get(field.name, pa.nulls(n_rows, field.type)) for field in schema]
    return pa.table(arrays, names=schema.names).cast(schema)


def _tokens(plain, sentences, words, gain):
    texts, starts = [], []
    for sentence in sentences.select(["text", "start_char"]).to_pylist():
        start = max(sentence["start_char"] - 1, 0)
        for word in sentence["text"].split():
            texts.append(f" {word}" if start else word)
            starts.append(start)
            start += len(texts[-1])
    first_positions = sentences["first_position"].to_numpy()[:, None]
    columns = dict(zip(plain.column_names, plain.columns, strict=True)) | {
        "example_id": np.repeat(sentences["example_id"].to_numpy(), WORDS_IN_SENTENCE),
        "position": (first_positions + np.arange(WORDS_IN_SENTENCE)).ravel(),
        "token_id": words.ravel(),
        "token": texts,
        "start_char": starts,
        "end_char": np.add(starts, list(map(len, texts))),
    }
    if gain is not None:
        without = np.maximum(plain["cross_entropy"].to_numpy() + gain.ravel(), 0)
        columns["cross_entropy_without_context"] = without.astype(np.float32)
        columns["context_kl"] = np.abs(gain.ravel()).astype(np.float32)
    return _table(TOKENS, columns)


def _layers(plain, tokens, n_layers, lens_layers):
    columns = dict(zip(plain.column_names, plain.columns, strict=True))
    for key in ("example_id", "position"):
        columns[key] = np.repeat(tokens[key].to_numpy(), n_layers + 1)
    del columns["expected_cross_entropy"], columns["expected_rank"]
    if lens_layers == "all":
        return _table(LAYERS, columns)
    del columns["step_size"], columns["step_angle"]
    return _table(LAYERS, columns).filter(pc.field("layer") == n_layers)


def _predictions(sentences, tokens, wrong, source, labels, contexts, has_context):
    texts, spans = [[] for _ in source], [[] for _ in source]
    for sentence, is_wrong in zip(sentences.to_pylist(), wrong, strict=True):
        texts[sentence["example_id"]].append(sentence["text"])
        if is_wrong:
            spans[sentence["example_id"]].append([sentence["start_char"], sentence["end_char"]])
    ends = np.cumsum([len(own) * WORDS_IN_SENTENCE for own in texts])
    cross_entropies = np.split(tokens["cross_entropy"].to_numpy(), ends[:-1])
    predictions = (
        {
            "example_id": index,
            "prompt": f"What does source {source[index]} say?",
            "emitted": " ".join(texts[index]),
            "correct": not spans[index] if labels else None,
            "cross_entropy": cross_entropy.mean(),
            "max_cross_entropy": cross_entropy.max(),
            "sequence_cross_entropy": cross_entropy.sum(),
            "n_tokens": len(cross_entropy),
            "group_id": f"source {source[index]}",
            "answers": [],
            "prompt_tokens": 40,
            "extra": json.dumps({"writer": f"writer {index % 3}"}),
            "context": contexts[source[index]] if has_context else None,
            "spans": json.dumps(spans[index]) if labels == "spans" else None,
        }
        for index, cross_entropy in enumerate(cross_entropies)
    )
    return table_of(PREDICTIONS, predictions)
