"""What `fit-lens` asks of a replica. The driver imports this module, so torch comes on use."""

from typing import Any

from reslens.tasks.lens.fit_regression import Batch, RegressionShard, RegressionSums
from reslens.tasks.lens.fitted_file import Floats, LensFile


def sum_shard(replica: Any, shard: RegressionShard) -> RegressionSums:
    from reslens.tasks.lens.fit_sums import regression_sums

    return regression_sums(replica.engine, shard)


def score_spans(lens: LensFile, replica: Any, spans: Batch) -> Floats:
    from reslens.tasks.lens.fit_sums import held_out_kl

    return held_out_kl(replica.engine, lens, spans)
