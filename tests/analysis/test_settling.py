"""What the summary claims of settling, against depths that are planted in `layers`."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pytest

from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.report.compared_runs import Compared
from reslens.tasks.report.figures.settling_figures import settling_by_run, settling_depths
from tests.analysis.edits import with_columns, wrong_of
from tests.synthetic import synthetic_run

pytestmark = pytest.mark.usefixtures("fewest_draws")

N, N_LAYERS = 300, 8
RUN = synthetic_run(N, N_LAYERS, final_signal=0.5, layer_signal=0)
WRONG = wrong_of(RUN)
USUAL = np.random.default_rng(0).integers(3, 7, N)
NO_GAIN = "There is no evidence that the depth tells anything beyond the final layer"


def settling_at(depth, run=RUN):
    """Each token is on top at layer 0 too, which is not yet to stay."""
    layer = np.arange(N_LAYERS + 1)
    is_on_top = (layer >= depth[:, None]) | (layer == 0)
    return with_columns(run, "layers", rank=np.where(is_on_top, 1, 2).ravel())


@pytest.mark.parametrize(
    ("delay", "claim", "beyond"),
    [
        (2, "Wrong answers settle {:.2f} layers later", "The depth tells something beyond"),
        (0, "No evidence that wrong answers settle later or earlier", NO_GAIN),
        (-1, "Wrong answers settle {:.2f} layers earlier", "The depth tells something beyond"),
    ],
)
def test_the_words_follow_a_rising_a_flat_and_a_falling_case(delay, claim, beyond):
    depth = USUAL + delay * WRONG
    settling = analyse(settling_at(depth)).summary.settling
    correct, wrong = depth[~WRONG], depth[WRONG]
    assert (settling.correct, settling.wrong) == pytest.approx((correct.mean(), wrong.mean()))
    assert settling.difference == pytest.approx(wrong.mean() - correct.mean())
    assert settling.low < delay < settling.high
    error = np.sqrt(correct.var() / len(correct) + wrong.var() / len(wrong))
    assert settling.high - settling.low == pytest.approx(2 * 1.96 * error, rel=0.1)
    assert settling.text.startswith(claim.format(abs(settling.difference)))
    assert (
        f"layer {wrong.mean():.2f} of 8, and correct ones at {correct.mean():.2f}" in settling.text
    )
    assert beyond in settling.text
    ends = sorted(abs(end) if delay else end for end in (settling.low, settling.high))
    assert re.search(r"interval \+?{:.2f} to \+?{:.2f}".format(*ends), settling.text)


def test_a_depth_that_repeats_the_final_layer_is_later_and_adds_nothing():
    run = synthetic_run(N, N_LAYERS, final_signal=2, layer_signal=0)
    final = run.rows.predictions["cross_entropy"].to_numpy()
    depth = 2 + np.searchsorted(np.quantile(final, [0.25, 0.5, 0.75]), final)
    settling = analyse(settling_at(depth, run)).summary.settling
    assert settling.direction == "later" and NO_GAIN in settling.text


def test_answers_of_one_group_count_as_one_in_the_interval():
    run = synthetic_run(N, N_LAYERS, groups=15)
    run = with_columns(run, "predictions", correct=np.arange(N) % 15 < 7)
    grouped = analyse(settling_at(USUAL[np.arange(N) % 15], run)).summary.settling
    assert grouped.high - grouped.low > 1.5


def test_a_small_run_gets_the_depths_and_no_claim_about_the_control():
    small = synthetic_run(12, N_LAYERS, accuracy=0.5)
    settling = analyse(settling_at(np.where(wrong_of(small), 9, 4), small)).summary.settling
    assert (settling.correct, settling.wrong, settling.verdict.outcome) == (4, 9, "too_few")
    assert "is 9.00, and that of correct ones 4.00, where a token that is not" in settling.text
    assert "after all 8 layers counts as 9" in settling.text and "of 8" not in settling.text
    assert analyse(synthetic_run(12, 2, accuracy=1)).summary.settling is None


def test_the_figures_hold_the_shares_the_accuracies_and_the_relative_depths():
    depth = USUAL + 2 * WRONG
    analysis = analyse(settling_at(depth))
    by_class, accuracy = settling_depths(analysis, analysis.summary.settling).axes
    layers = range(3, 9)
    for bars, of_class in zip(by_class.containers, (~WRONG, WRONG), strict=True):
        shares = [np.mean(depth[of_class] == layer) for layer in layers]
        assert bars.datavalues == pytest.approx(shares)
    expected = [[layer, np.mean(~WRONG[depth == layer])] for layer in layers]
    assert accuracy.lines[1].get_xydata() == pytest.approx(np.array(expected))

    depths, _ = settling_by_run([Compared(RUN.info, analysis.summary, analysis.metrics)]).axes
    expected = [depth[~WRONG].mean() / N_LAYERS, depth[WRONG].mean() / N_LAYERS]
    assert [line.get_xdata()[0] for line in depths.lines] == pytest.approx(expected)


def test_only_the_layers_that_were_read_count_and_the_words_say_so():
    depth, read = USUAL + 2 * WRONG, np.array([4, 6, 8])
    run = settling_at(depth)
    layers = run.rows.layers.filter(pc.field("layer").isin(read))
    settling = analyse(replace(run, rows=replace(run.rows, layers=layers))).summary.settling
    first_read = read[np.searchsorted(read, depth)]
    assert settling.wrong == pytest.approx(first_read[WRONG].mean())
    assert settling.correct == pytest.approx(first_read[~WRONG].mean())
    assert settling.layers == (4, 6, 8) and "Only layers 4, 6, 8 were read." in settling.text
