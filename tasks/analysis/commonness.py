"""How often other answers have a unit's tokens. It is the one control that needs other answers."""

from collections.abc import Mapping

import numpy as np

from reslens.tasks.analysis.results import Bools, Floats, Ints
from reslens.tasks.analysis.traces import Traces


def count_tokens(traces: Traces, counted: Bools) -> dict[int, int]:
    """How often the `counted` units emit each token id."""
    emitted = traces.integers("token_id")[counted[traces.unit_of_token]]
    token_ids, counts = np.unique(emitted, return_counts=True)
    return dict(zip(token_ids.tolist(), counts.tolist(), strict=True))


def commonness(traces: Traces, counts: Mapping[int, int]) -> Floats:
    """The log of each token's smoothed share of `counts`, averaged over the unit."""
    seen = np.array([counts.get(token, 0) for token in traces.integers("token_id").tolist()])
    return traces.mean(np.log((seen + 1) / (sum(counts.values()) + 1)))


def commonness_elsewhere(traces: Traces, groups: Ints, counted: Bools) -> Floats:
    """`commonness` among the `counted` units of the other groups.

    A new answer's group is absent from the counts. Leaving out a training unit's own group makes
    the number mean the same in training as in use.
    """
    unit = traces.unit_of_token
    token_id, group, is_counted = traces.integers("token_id"), groups[unit], counted[unit]

    def count_with_same(key: Ints) -> Floats:
        """(token,) how many counted tokens have this token's key."""
        _, index = np.unique(key, return_inverse=True)
        return np.asarray(np.bincount(index, is_counted)[index], np.float64)

    token_and_group = token_id * (groups.max(initial=0) + 1) + group
    seen_elsewhere = count_with_same(token_id) - count_with_same(token_and_group)
    total_elsewhere = is_counted.sum() - count_with_same(group)
    return traces.mean(np.log((seen_elsewhere + 1) / (total_elsewhere + 1)))
