"""Whether a detector kept its promise on a run's labelled answers."""

import numpy as np

from reslens.tasks.analysis.results import Bools, Floats, Promise


def promise_kept(
    wrong: Bools, flagged: Floats, auc: float | None, max_error: float | None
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
    held = None
    if max_error is not None:
        result = "was not put to the test"
        if share_wrong is not None:
            held = share_wrong <= max_error
            result = "held" if held else "did not hold"
        message += f" Its promise of at most {100 * max_error:g}% wrong {result}."
    return Promise(auc, message, n_accepted, share_accepted, n_wrong, share_wrong, max_error, held)
