"""Each stored table, declared once: its columns' types, and the comments that SQL clients show.

The Arrow schemas and the public views follow from these entries. A new column is one line here and
one in a migration. Nothing here imports Arrow, so `reslens sql` starts at once.
"""

from dataclasses import dataclass, field

from reslens.storage import exit_rules

Columns = dict[str, tuple[str, str]]  # name -> SQL type, comment
HALVES = "USMALLINT[]"  # DuckDB has no 16-bit float, so a vector is stored as its numbers' bits
ALTERNATIVES = "STRUCT(token VARCHAR, probability FLOAT)[]"


@dataclass(frozen=True)
class Table:
    """`stored_<name>`, which also has `run_id`."""

    comment: str | None  # of its view; a table without one has no view
    key: tuple[str, ...]  # orders the rows of one run
    columns: Columns
    joined: Columns = field(default_factory=dict)  # what its view takes from another table
    query: str | None = None  # gives the rows of a view that has no table of its own


_EXAMPLE: Columns = {"example_id": ("BIGINT", "Counts the source's non-empty data rows from 0.")}
_POSITION = _EXAMPLE | {"position": ("INTEGER", "Counts emitted tokens from 0.")}
_SENTENCE = _EXAMPLE | {"sentence": ("INTEGER", "Counts an answer's sentences from 0.")}
_PROMPT: Columns = {"prompt": ("VARCHAR", "The text before any template.")}
_LAYER: Columns = {
    "layer": ("INTEGER", "0 is the input to the first block, k the output of block k.")
}
_SIGNAL: Columns = {
    "signal": ("VARCHAR", "The score that is to tell wrong answers from correct ones.")
}
_LENGTH: Columns = {
    "sequence_cross_entropy": ("FLOAT", "Of the final layer: the sum over the answer's tokens."),
    "n_tokens": ("INTEGER", "The number of tokens in that sum."),
}
_DETECTED: Columns = {
    "error_probability": ("DOUBLE", "From the last --detector that was given; otherwise NULL."),
    "flagged": ("BOOLEAN", "Whether error_probability is over the detector's threshold."),
}
_METRICS: Columns = _SIGNAL | {
    "layer": ("INTEGER", "NULL for a signal of the whole example."),
    "auc": ("DOUBLE", "Area under the ROC curve; NULL where it is undefined."),
    "auc_low": ("DOUBLE", "Lower end of its 95% interval, by a bootstrap over groups."),
    "auc_high": ("DOUBLE", "Upper end."),
    "auprc": ("DOUBLE", "Average precision."),
    "aurc": ("DOUBLE", "Area under the risk-coverage curve."),
    "brier": ("DOUBLE", "Brier score, for a signal that is a probability."),
    "n_correct": ("BIGINT", "Correct answers."),
    "n_wrong": ("BIGINT", "Wrong answers."),
    "prr": ("DOUBLE", "Prediction-rejection ratio: 0 is chance, 1 an oracle."),
    "ece": ("DOUBLE", "Expected calibration error, for a signal that is a probability."),
    "cost": ("DOUBLE", "The mean number of tokens computed for an answer's score."),
}
_SCORE: Columns = _SIGNAL | {
    "value": ("DOUBLE", "Rises with doubt. A classifier's is its out-of-fold probability.")
}
_SENTENCE_DETECTED: Columns = {
    "error_probability": (
        "DOUBLE",
        "From the last --detector; without one, out of fold from the run's labels, if it has any.",
    ),
    "flagged": ("BOOLEAN", "Whether that is over the detector's threshold, or else over one half."),
}

TABLES = {
    "runs": Table(
        "One row for each run.",
        (),
        {
            "kind": ("VARCHAR", "score, or generate."),
            "model": ("VARCHAR", "The hub id or folder, as first given."),
            "dataset": ("VARCHAR", "The data set's name or path, as first given."),
            "status": (
                "VARCHAR",
                "running, interrupted, failed or complete. A killed run stays running.",
            ),
            "settings": ("JSON", "The options that decide the numbers, as JSON."),
            "model_revision": ("VARCHAR", "The hub's commit, or a hash of the folder's files."),
            "parameters": ("BIGINT", "The model's number of parameters."),
            "n_layers": ("INTEGER", "The number of blocks, which is also the final layer's."),
            "data_hash": ("VARCHAR", "SHA-256 of the examples, whatever form they were saved in."),
            "examples": ("BIGINT", "How many examples there are, scored or not."),
            "command": ("VARCHAR", "The command line that repeats the run."),
            "versions": ("JSON", "Of Python and the main libraries, as JSON."),
            "started_at": ("TIMESTAMP", "In UTC."),
            "finished_at": ("TIMESTAMP", "In UTC; NULL until the run is complete."),
            "summary": ("JSON", "The headline numbers of a complete run, as JSON."),
            "error": ("VARCHAR", "Why a run failed."),
            "grading": ("VARCHAR", "The rules that gave `correct`, such as text 2, or labels."),
            "name": ("VARCHAR", "From --name. No other run in this file has it."),
        },
        {
            "forward_path": (
                "VARCHAR",
                "How prompts ran: packed, padded, fused, stepped or recomputed, joined by +.",
            )
        },
    ),
    "predictions": Table(
        "One row for each scored example.",
        ("example_id",),
        _EXAMPLE
        | _PROMPT
        | {
            "expected": ("VARCHAR", "The accepted answer that matched, or else the first."),
            "emitted": (
                "VARCHAR",
                "What the model said; with --match exact, up to its first wrong token.",
            ),
            "correct": ("BOOLEAN", "NULL where the answer is unlabelled, as in a generation."),
            "cross_entropy": (
                "FLOAT",
                "Of the final layer, in nats: the mean over the rows in tokens.",
            ),
            "max_cross_entropy": ("FLOAT", "Likewise the maximum."),
            "group_id": ("VARCHAR", "Examples that are not independent share a group."),
            "answers": ("VARCHAR[]", "All accepted answers."),
            "prompt_tokens": ("INTEGER", "With template and start token."),
            "extra": ("JSON", "The source's other columns, as JSON."),
            "messages": ("JSON", "The conversation before the answer, where the data has one."),
        }
        | _LENGTH
        | {
            "finish_reason": (
                "VARCHAR",
                "Why a reply stopped: end, newline, length, loop or refused.",
            ),
            "thinking": ("VARCHAR", "With --thinking, what came before the answer."),
            "p_true": ("FLOAT", "With --p-true, -log p('True') when asked if the answer is true."),
            "p_true_tokens": ("INTEGER", "The tokens that asking took."),
            "context": ("VARCHAR", "With --context-column, what the answer should rest on."),
            "spans": ("JSON", "With --spans-column, the wrong parts of emitted: [[start, end]]."),
            "coe_r": ("FLOAT", "Chain-of-Embedding's CoE-R, of the answer's mean states."),
            "coe_c": ("FLOAT", "Likewise its CoE-C."),
            "rauq": ("FLOAT", "With --rauq, recurrent attention-based uncertainty."),
        },
        _DETECTED,
    ),
    "layers": Table(
        "One row for each example, position and layer.",
        ("example_id", "position", "layer"),
        _POSITION
        | _LAYER
        | {
            "cross_entropy": ("FLOAT", "-log p of the emitted token, in nats."),
            "expected_cross_entropy": (
                "FLOAT",
                "-log p of the expected answer's first token, at position 0.",
            ),
            "entropy": ("FLOAT", "Of this layer's distribution, in nats."),
            "kl_to_final": ("FLOAT", "KL(final layer || this layer), in nats."),
            "rank": ("INTEGER", "The emitted token's; 1 is the top."),
            "top_token": ("VARCHAR", "This layer's likeliest token."),
            "top_token_id": ("INTEGER", "Its id."),
            "step_size": (
                "FLOAT",
                "Distance from the layer before's residual vector; NULL at layer 0.",
            ),
            "step_angle": ("FLOAT", "Angle to that vector, in radians; NULL at layer 0."),
            "top_probability": ("FLOAT", "The probability of top_token."),
            "expected_rank": ("INTEGER", "The expected answer's first token's, at position 0."),
        },
    ),
    "tokens": Table(
        "One row for each token of an answer. --match exact has the first token alone.",
        ("example_id", "position"),
        _POSITION
        | {
            "token_id": ("INTEGER", "In the model's vocabulary."),
            "token": (
                "VARCHAR",
                "Its text. A character that spans tokens stands in the last of them.",
            ),
            "cross_entropy": ("FLOAT", "Of the final layer, in nats."),
            "margin": ("FLOAT", "The final layer's top logit less its second."),
            "total_step_size": (
                "FLOAT",
                "Distance from layer 0's residual vector to the final layer's.",
            ),
            "total_step_angle": ("FLOAT", "Angle between the two, in radians."),
            "alternatives": (
                ALTERNATIVES,
                "The final layer's five likeliest tokens, with their probabilities.",
            ),
            "start_char": ("INTEGER", "Where it starts in the answer, in code points."),
            "end_char": ("INTEGER", "Where it ends. One that only ends the answer is empty."),
            "cross_entropy_without_context": (
                "FLOAT",
                "Of the final layer, when the answer is read without its context.",
            ),
            "context_kl": ("FLOAT", "KL(with the context || without it), of the final layer."),
            "self_certainty": ("FLOAT", "KL(uniform || the final layer), in nats."),
        },
        _DETECTED,
    ),
    "skipped": Table(
        "One row for each example that was not scored.",
        ("example_id",),
        _EXAMPLE | _PROMPT | {"reason": ("VARCHAR", "Why.")},
    ),
    "metrics": Table(
        "One row for each signal, and layer where it has one. Wrong is the positive class.",
        ("signal", "layer"),
        _METRICS,
    ),
    "choices": Table(
        "One row for each example and choice, with --choices-column.",
        ("example_id", "choice"),
        _EXAMPLE
        | {
            "choice": ("INTEGER", "Counts an example's choices from 0."),
            "text": ("VARCHAR", "The choice."),
            "log_probability": ("FLOAT", "At the final layer: the sum over its tokens."),
            "n_tokens": ("INTEGER", "The number of tokens in that sum."),
            "chosen": ("BOOLEAN", "Whether the model picks it."),
            "expected": ("BOOLEAN", "Whether it is the right one."),
            "layer_probabilities": ("FLOAT[]", "Its probability at each layer that was read."),
        },
    ),
    "scores": Table(
        "One row for each example and signal.",
        ("example_id", "signal"),
        _EXAMPLE | _SCORE,
    ),
    "samples": Table(
        "One row for each example and draw, with --samples.",
        ("example_id", "sample"),
        _EXAMPLE
        | {"sample": ("INTEGER", "Counts draws from 0."), "text": ("VARCHAR", "The drawn answer.")}
        | _LENGTH
        | {
            "cluster": ("INTEGER", "An example's draws that mean the same share a cluster."),
            "agrees": ("BOOLEAN", "Whether it means the same as the run's own answer."),
            "similarity": ("FLOAT", "To that answer, from 0 to 1."),
        },
    ),
    "states": Table(
        "One row for each example and stored layer, with --probe.",
        ("example_id", "layer"),
        _EXAMPLE
        | _LAYER
        | {"state": (HALVES, "The residual vector at the place of --probe-at, in half precision.")},
    ),
    "sentences": Table(
        "One row for each sentence, in runs with long answers, contexts or spans.",
        ("example_id", "sentence"),
        _SENTENCE
        | {
            "start_char": ("INTEGER", "Where it starts in the answer, in code points."),
            "end_char": ("INTEGER", "Where it ends."),
            "text": ("VARCHAR", "The sentence."),
            "correct": ("BOOLEAN", "False if it touches a marked span; NULL without spans."),
            "first_position": ("INTEGER", "Of its first token. Every token has one sentence."),
            "n_tokens": ("INTEGER", "Its number of tokens."),
            "evidence": ("VARCHAR", "The part of the context that bears most on it."),
            "evidence_start_char": ("INTEGER", "Where that starts in the context."),
            "evidence_end_char": ("INTEGER", "Where that ends."),
            "non_entailment": ("FLOAT", "With --entailment-model, 1 - p(the context entails it)."),
            "claim": ("VARCHAR", "What is judged against the context; empty if it claims nothing."),
            "contradiction": ("FLOAT", "With --entailment-model, p(the context contradicts it)."),
            "claim_probability": (
                "FLOAT",
                "Where a probe found no claim, p(it makes one after all).",
            ),
        },
        _SENTENCE_DETECTED,
    ),
    "sentence_attention": Table(
        "One row for each sentence, with --context-column, where attention can be read.",
        ("example_id", "sentence"),
        _SENTENCE
        | {
            "shares": (
                HALVES,
                "The mean share of attention on the context: a layer's heads, then the next's.",
            )
        },
    ),
    "sentence_states": Table(
        "One row for each sentence and stored layer, with --probe.",
        ("example_id", "sentence", "layer"),
        _SENTENCE
        | _LAYER
        | {"state": (HALVES, "The mean residual vector of its tokens, in half precision.")},
    ),
    "sentence_scores": Table(
        "One row for each sentence and signal.",
        ("example_id", "sentence", "signal"),
        _SENTENCE | _SCORE,
    ),
    "sentence_metrics": Table(
        "As metrics, for sentences that have labels.", ("signal", "layer"), _METRICS
    ),
    "slices": Table(
        "AUCs by a column of the data, for each --by that was given to table, report or evaluate.",
        ("by_column", "scope", "value", "signal"),
        {
            "by_column": ("VARCHAR", "The column, or several with commas between them."),
            "scope": (
                "VARCHAR",
                "value; within, pooled over the values; all answers; or column, for it alone.",
            ),
            "value": ("VARCHAR", "The column's value, where scope is value."),
            "signal": ("VARCHAR", "NULL for the column alone, whose AUC is out of fold."),
            **{name: _METRICS[name] for name in ("auc", "auc_low", "auc_high")},
            "n_correct": ("BIGINT", "Correct answers; for within, of values that have both kinds."),
            "n_wrong": ("BIGINT", "Likewise wrong answers."),
            "explained": ("BOOLEAN", "For within: whether the column explains most of the AUC."),
        },
    ),
    "sentence_detections": Table(None, ("example_id", "sentence"), _SENTENCE | _SENTENCE_DETECTED),
    "embeddings": Table(
        None,
        ("token_id",),
        {
            "token_id": ("INTEGER", "A token that the run emitted."),
            "embedding": (HALVES, "Its input embedding."),
        },
    ),
    # What a detector says of each answer (NULL position) or of each generated token.
    "detections": Table(None, ("example_id", "position"), _POSITION | _DETECTED),
    "ledger": Table(
        None,
        ("first_example_id",),
        {
            "first_example_id": ("BIGINT", "Names a shard, which is committed with its rows."),
            "forward_paths": ("VARCHAR[]", "How its prompts ran."),
        },
    ),
}
# These belong to no single run, and have no view.
SHARED_TABLES = {
    "replies": Table(
        None,
        ("request_hash",),
        {
            "request_hash": ("VARCHAR", "Of the server, the model and all that was asked."),
            "server": ("VARCHAR", "Its address."),
            "model": ("VARCHAR", "Its name there."),
            "text": ("VARCHAR", "A reply, a sample or a verdict, after its thought."),
            "finish_reason": ("VARCHAR", "end, length or refused."),
        },
    ),
    "reply_uses": Table(
        None,
        ("run_id", "request_hash"),
        {
            "run_id": ("VARCHAR", "A run that has made the request."),
            "request_hash": ("VARCHAR", "As in `replies`, which lacks it until it is answered."),
        },
    ),
}
_EARLY_EXIT = Table(
    "One row for each rule and threshold at which tokens could have left the model early.",
    ("rule", "threshold"),
    {
        "rule": (
            "VARCHAR",
            "layer; or confidence, at the first layer after 0 that is sure enough.",
        ),
        "threshold": ("DOUBLE", "That layer, or the least top_probability."),
        "layers_saved": ("DOUBLE", "The share of the blocks that would not have run."),
        "same_token": ("DOUBLE", "The share of tokens whose top token there is the final layer's."),
        "accuracy": ("DOUBLE", "With those top tokens as answers; NULL unless of the next token."),
    },
    query=exit_rules.QUERY,
)
VIEWS = {name: table for name, table in TABLES.items() if table.comment}
VIEWS["early_exit"] = _EARLY_EXIT
# What scoring yields for an example, and what is computed from a whole run.
EXAMPLE_TABLES = (
    "predictions",
    "tokens",
    "layers",
    "skipped",
    "choices",
    "samples",
    "states",
    "sentences",
    "sentence_attention",
    "sentence_states",
)
DERIVED_TABLES = (
    "metrics",
    "scores",
    "detections",
    "sentence_metrics",
    "sentence_scores",
    "sentence_detections",
    "slices",
)
