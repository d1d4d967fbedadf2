"""Whether a detector kept its promise on a run's labelled answers."""

import numpy as np

from reslens.tasks.analysis.results import Bools, Floats, Promise

_RESULTS = {True: "held", False: "did not hold", None: "was not put to the test"}


def promise_kept(
    wrong: Bools, flagged: Floats, auc: float | None, max_error: float | None, recall: float | None
) -> Promise:
    """`flagged` is 1, 0, or NaN for a detector without a threshold."""
    message = "" if auc is None else f"The detector's AUC here is {auc:.3f}. "
    if np.isnan(flagged).all():
        return Promise(auc, f"{message}It has no threshold, so it promises nothing.")
    accepted = flagged == 0
    n_accepted, n_wrong = int(accepted.sum()), int(wrong[accepted].sum())
    share_accepted = n_accepted / len(wrong)
    message += f"It accepted {n_accepted:,} of {len(wrong):,} labelled answers "
    message += f"({share_accepted:.1%})"
    share_wrong = None
    if n_accepted:
        share_wrong = n_wrong / n_accepted
        message += f", and {n_wrong:,} of those are wrong ({share_wrong:.1%})"
    message += "."
    share_caught = float((~accepted)[wrong].mean()) if wrong.any() else None
    if max_error is None and share_caught is not None:
        message += f" It flagged {share_caught:.1%} of the wrong answers."
    held = None
    if max_error is not None:
        held = None if share_wrong is None else share_wrong <= max_error
        message += f" Its promise of at most {100 * max_error:g}% wrong {_RESULTS[held]}."
    elif recall is not None:
        held = None if share_caught is None else share_caught >= recall
        message += f" Its promise to flag at least {100 * recall:g}% {_RESULTS[held]}."
    counts = n_accepted, share_accepted, n_wrong, share_wrong
    return Promise(auc, message, *counts, max_error, held, recall, share_caught)
