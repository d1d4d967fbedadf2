"""Made-up runs with known structure, for tests and benchmarks that need no model."""

import numpy as np
import pyarrow as pa

from reslens.storage.records import (
    EMBEDDINGS,
    LAYERS,
    PREDICTIONS,
    SAMPLES,
    SKIPPED,
    STATES,
    TOKENS,
    Rows,
    RunInfo,
    StoredRun,
    column_of,
    table_of,
)
from reslens.storage.run_settings import RunSettings
from reslens.tasks.grading.rules import RuleGrader

WORDS = pa.array([" the", " a", " of", " time", " cake", " alike", " Paris", " day", " ice", ","])


def synthetic_run(
    n=200,
    n_layers=12,
    *,
    seed=0,
    kind="score",
    max_tokens=1,
    accuracy=0.4,
    final_signal=1.5,
    layer_signal=1.0,
    groups=None,
    group_effect=0.0,
    skipped=0,
    unlabelled=0,
    states=(),
    state_signal=1.0,
    width=16,
    samples=0,
    run_id="synthetic",
    model="synthetic/model",
):
    """A run of `n` scored examples.

    A wrong answer moves the final layer by `final_signal` standard deviations and, independently,
    the middle layers by `layer_signal`. So the true AUC of a one-token answer's final cross-entropy
    is Phi(final_signal / sqrt(2)), and with both at 0 the labels are random.

    With `max_tokens` over 1, answers have 1 to that many tokens (`--match text`); a generate run
    has exactly that many for each example. `groups` is their number, by default one for each
    example. `group_effect` gives each group its own error rate and its own mark on the layers,
    which says nothing about any other group.

    The last `unlabelled` examples have no answer. `states` names the layers that have vectors,
    whose first number a wrong answer moves by `state_signal` standard deviations. `samples` is the
    number of draws for each example; those of a wrong answer agree with it less often.
    """
    rng = np.random.default_rng(seed)
    generating = kind == "generate"
    group = np.arange(n) % (groups or max(n, 1))
    n_groups = group.max(initial=0) + 1
    with np.errstate(divide="ignore"):
        log_odds = np.log(1 - accuracy) - np.log(accuracy)
    log_odds = log_odds + group_effect * rng.normal(size=n_groups)
    wrong = rng.logistic(size=n) < log_odds[group]
    lengths = np.full(n, max_tokens) if generating else rng.integers(1, max_tokens + 1, n)
    owner = np.repeat(np.arange(n), lengths)  # (token,)
    starts = np.cumsum(lengths) - lengths
    position = np.arange(len(owner)) - starts[owner]

    def noise(*shape):
        return rng.standard_normal(shape, dtype=np.float32)

    shape = (len(owner), n_layers + 1)
    depth = np.linspace(0, 1, n_layers + 1, dtype=np.float32)
    error = wrong[owner, None].astype(np.float32)
    mark = group_effect * noise(n_groups, n_layers + 1)[group[owner]]
    final = np.exp(0.5 * (noise(len(owner), 1) + final_signal * error) - 0.5)
    lateness = noise(len(owner), 1) + layer_signal * error
    distance = 12 * (1 - depth) ** 2 * np.exp(0.3 * (lateness + 0.3 * noise(*shape) + mark))
    cross_entropy = final + distance  # (token, layer)
    rank = np.maximum(1, np.exp(np.minimum(distance, 10)).astype(np.int32))
    token_id = np.minimum(rng.geometric(0.3, len(owner)), len(WORDS)) - 1
    other = (token_id[:, None] + rng.integers(1, len(WORDS), shape)) % len(WORDS)
    top_id = np.where(rank == 1, token_id[:, None], other).ravel()
    first_layer = np.tile(depth == 0, len(owner))
    step_size, step_angle = 5 * np.exp(0.2 * noise(*shape)), 0.4 * np.exp(0.2 * noise(*shape))
    expected_rank = rank + wrong[owner, None]
    layers = {
        "example_id": np.repeat(owner, n_layers + 1),
        "position": np.repeat(position, n_layers + 1),
        "layer": np.tile(np.arange(n_layers + 1), len(owner)),
        "cross_entropy": cross_entropy.ravel(),
        "expected_cross_entropy": pa.array(
            (cross_entropy + error * (1 + 4 * depth)).ravel(),
            mask=np.repeat((position > 0) | generating, n_layers + 1),
        ),
        "entropy": ((2 * final + 0.3 * distance) * np.exp(0.2 * noise(*shape))).ravel(),
        "kl_to_final": (0.7 * distance * np.exp(0.2 * noise(*shape))).ravel(),
        "rank": rank.ravel(),
        "top_token": WORDS.take(top_id),
        "top_token_id": top_id,
        "step_size": pa.array(step_size.ravel(), mask=first_layer),
        "step_angle": pa.array(step_angle.ravel(), mask=first_layer),
        "top_probability": np.exp(-final - 0.2 * distance).ravel(),
        "expected_rank": pa.array(
            expected_rank.ravel(), mask=np.repeat((position > 0) | generating, n_layers + 1)
        ),
    }

    final = final[:, 0]
    top = np.exp(-final)[:, None]
    probability = np.hstack([top, np.minimum(top, 1 - top) * 0.5 ** np.arange(1, 5)])
    likeliest = WORDS.take(((token_id[:, None] + np.arange(5)) % len(WORDS)).ravel())
    alternatives = pa.StructArray.from_arrays(
        [likeliest, pa.array(probability.ravel(), pa.float32())], ["token", "probability"]
    )
    tokens = {name: [None] * len(owner) for name in TOKENS.names} | {
        "example_id": owner,
        "position": position,
        "token_id": token_id,
        "token": WORDS.take(token_id),
        "cross_entropy": final,
        "margin": np.log(probability[:, 0] / probability[:, 1]),
        "total_step_size": 20 * np.exp(0.1 * noise(len(owner))),
        "total_step_angle": 1.4 * np.exp(0.05 * noise(len(owner))),
        "alternatives": pa.ListArray.from_arrays(5 * np.arange(len(owner) + 1), alternatives),
    }

    texts = tokens["token"].to_pylist()
    emitted = ["".join(texts[at : at + size]) for at, size in zip(starts, lengths, strict=True)]
    expected = ["other" if bad else text.strip() for text, bad in zip(emitted, wrong, strict=True)]
    labelled = (np.arange(n) < n - unlabelled) & (not generating)
    expected = [answer if known else None for answer, known in zip(expected, labelled, strict=True)]
    predictions = {name: [None] * n for name in PREDICTIONS.names} | {
        "example_id": np.arange(n),
        "prompt": [f"Prompt number {i} ends in" for i in range(n)],
        "answers": [[] if answer is None else [answer] for answer in expected],
        "group_id": [f"group {g}" for g in group],
        "extra": ["{}"] * n,
        "expected": expected,
        "emitted": emitted,
        "correct": pa.array(~wrong, mask=~labelled),
        "cross_entropy": np.add.reduceat(final, starts) / lengths,
        "max_cross_entropy": np.maximum.reduceat(final, starts),
        "prompt_tokens": rng.integers(2, 12, n),
        "sequence_cross_entropy": np.add.reduceat(final, starts),
        "n_tokens": lengths,
        "finish_reason": ["length" if generating else "end" if max_tokens > 1 else None] * n,
    }
    left_out = (
        {"example_id": n + i, "prompt": "", "reason": "the prompt is empty"} for i in range(skipped)
    )
    rows = Rows(
        pa.table(predictions, PREDICTIONS),
        pa.table(tokens, TOKENS),
        pa.table(layers, LAYERS),
        table_of(SKIPPED, left_out),
        samples=_samples(rng, wrong, emitted, samples),
        states=_states(rng, wrong, states, width, state_signal),
        embeddings=_embeddings(np.unique(token_id), width),
    )
    settings = RunSettings.of(_settings(generating, max_tokens))
    info = RunInfo(
        run_id, kind, model, "0" * 40, 124_000_000, n_layers, "synthetic", "1" * 16, settings,
        command=f"reslens run --model {model}", versions={"reslens": "0.1.0"}, status="complete",
        grading=None if generating else RuleGrader.of(settings.match, None).name,
    )  # fmt: skip
    return StoredRun(info, rows)


def _samples(rng, wrong, emitted, draws):
    owner = np.repeat(np.arange(len(wrong)), draws)
    agrees = rng.random(len(owner)) < np.where(wrong, 0.3, 0.7)[owner]
    cluster = np.where(agrees, 0, rng.integers(1, 4, len(owner)))
    columns = {
        "example_id": owner,
        "sample": np.tile(np.arange(draws), len(wrong)),
        "text": [f" other {c}" if c else emitted[i] for i, c in zip(owner, cluster, strict=True)],
        "sequence_cross_entropy": rng.exponential(size=len(owner)) + cluster,
        "n_tokens": np.where(agrees, 1, 2),
        "cluster": cluster,
        "agrees": agrees,
        "similarity": agrees.astype(np.float32),
    }
    return pa.table(columns, SAMPLES)


def _states(rng, wrong, layers, width, signal):
    owner = np.repeat(np.arange(len(wrong)), len(layers))
    vectors = np.empty((len(owner), width), np.float16)
    for block in np.array_split(vectors, len(owner) // 1024 + 1):  # never all of it in float32
        block[:] = rng.standard_normal(block.shape, dtype=np.float32)
    vectors[:, 0] += signal * wrong[owner]
    layer = np.tile(np.array(layers, np.int32), len(wrong))
    return pa.table([owner, layer, column_of(vectors)], schema=STATES)


def _embeddings(token_ids, width):
    """The same for every seed, as one model's are."""
    vectors = np.random.default_rng(0).normal(size=(len(WORDS), width))
    return pa.table([token_ids, column_of(vectors[token_ids])], schema=EMBEDDINGS)


def _settings(generating, max_tokens):
    always = {"dtype": "float32", "template": None, "chat": False, "bos": True, "limit": None}
    if generating:
        sampling = {"temperature": 0.0, "top_p": 1.0, "seed": 0, "text": None}
        return {**always, **sampling, "max_new_tokens": max_tokens}
    if max_tokens > 1:
        return {**always, "match": "text", "single_token": False, "max_new_tokens": max_tokens}
    return {**always, "match": "exact", "single_token": False}
