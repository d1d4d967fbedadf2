"""LM-Polygraph as a server: a JSON request on each line in, and its results out.

A request has `questions` to answer and score, or `samples` to score, or `scores` to rank.
Its calculators and estimators are called directly, which leaves out its manager's own time.
"""

import contextlib
import json
import sys
import time
from collections import defaultdict
from typing import Any

import numpy as np


def load(model_id: str, attention: str) -> Any:
    from lm_polygraph import WhiteboxModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(
        model_id, dtype="float32", attn_implementation=attention
    )
    tokenizer = AutoTokenizer.from_pretrained(model_id, padding_side="left")
    return WhiteboxModel(model, tokenizer, model_id, instruct=True)


def answer(model_id: str, questions: list[str], max_tokens: int, rows: int, rauq: bool) -> Any:
    """The scores have reslens's names. Only RAUQ needs eager attention."""
    from lm_polygraph import estimators
    from lm_polygraph.stat_calculators import EntropyCalculator, GreedyProbsCalculator

    scorers = {
        "cross_entropy": estimators.Perplexity(),
        "sequence_cross_entropy": estimators.MaximumSequenceProbability(),
        "entropy": estimators.MeanTokenEntropy(),
        "negative_self_certainty": estimators.SelfCertainty(),
    }
    if rauq:
        scorers["rauq"] = estimators.RAUQ(instruct=True)
    model = load(model_id, "eager" if rauq else "sdpa")
    greedy = GreedyProbsCalculator(output_attentions=rauq)
    greedy({}, questions[:1], model, 2)
    start = time.process_time()
    replies, scores = [], defaultdict(list)
    for first in range(0, len(questions), rows):
        stats = greedy({}, questions[first : first + rows], model, max_tokens) | {"model": model}
        stats |= EntropyCalculator()(stats)
        replies += stats["greedy_tokens"]
        for name, scorer in scorers.items():
            scores[name] += scorer(stats).tolist()
    return {"replies": replies, "scores": scores, "seconds": time.process_time() - start}


def score_samples(samples: list[list[dict[str, Any]]], cross_entropies: list[float]) -> Any:
    """From reslens's draws, with their clusters and similarities: the formulas alone."""
    from lm_polygraph import estimators

    def column(name: str) -> list[Any]:
        return [np.array([draw[name] for draw in draws]) for draws in samples]

    classes = [np.unique(clusters, return_inverse=True)[1] for clusters in column("cluster")]
    members = [[np.flatnonzero(own == one) for one in np.unique(own)] for own in classes]
    stats = {
        "sample_texts": column("text"),
        "sample_log_probs": [-values for values in column("sequence_cross_entropy")],
        "semantic_classes_entail": {"sample_to_class": classes, "class_to_sample": members},
        "greedy_sentence_similarity": column("similarity"),
        "greedy_log_likelihoods": [[-value] for value in cross_entropies],
    }
    return {
        "semantic_entropy": estimators.SemanticEntropy(use_unique_responses=True)(stats).tolist(),
        "cocoa": estimators.CocoaMSP()(stats).tolist(),
    }


def rank(scores: list[float], correct: list[bool]) -> Any:
    """`prr_0.5`, with the level of chance as it draws it, and as it is exactly."""
    from lm_polygraph.ue_metrics import PredictionRejectionArea
    from lm_polygraph.ue_metrics.ue_metric import get_random_scores, normalize_metric

    area, quality = PredictionRejectionArea(max_rejection=0.5), np.array(correct, float)
    found, oracle = area(scores, quality), area(-quality, quality)
    chances = {"drawn": get_random_scores(area, quality), "exact": quality.mean()}
    return {name: normalize_metric(found, oracle, chance) for name, chance in chances.items()}


def main() -> None:
    replies = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # a library's prints must not pass for replies
        for line in sys.stdin:
            request = json.loads(line)
            if "questions" in request:
                reply = answer(sys.argv[1], **request)
            else:
                reply = score_samples(**request) if "samples" in request else rank(**request)
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
