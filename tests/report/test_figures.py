import io
from dataclasses import replace
from itertools import pairwise

import matplotlib
import numpy as np
import pyarrow as pa
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from sklearn.metrics import roc_auc_score

from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import label, panels, render
from reslens.tasks.report.figures.comparison_figure import comparison
from reslens.tasks.report.figures.layer_figures import cross_entropy_by_layer, final_distribution
from reslens.tasks.report.figures.signal_figures import diagnostics, roc_curve
from reslens.tasks.report.figures.token_figures import heat_map, token_bars
from reslens.tasks.report.palette import LEGEND, shade
from reslens.tasks.report.shown_examples import read_texts
from tests.report.runs import AWKWARD, as_shown, compared, generation, with_info, with_user_signals
from tests.synthetic import synthetic_run

# matplotlib warns when it draws a box for a glyph that it lacks.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def scored():
    """An analysis, each example's cross-entropy by layer, and which are wrong."""
    run = synthetic_run(120, 3, samples=2)
    by_layer = run.rows.layers["cross_entropy"].to_numpy().reshape(120, 4)
    return analyse(run), by_layer, ~run.rows.predictions["correct"].to_numpy()


def pieces_of(run):
    return read_texts(run, [0], 1000)[0].pieces


def line(axes, start):
    return next(line for line in axes.lines if line.get_label().startswith(start))


def luminance(colour):
    channels = np.array(list(bytes.fromhex(colour[1:]))) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def test_an_axis_label_keeps_clear_of_wide_ticks():
    figure, (axes,) = panels(1, 3, 3)
    label(axes, "", "x", "y")
    axes.set_yticks([0.5], ["12.25%"])
    figure.draw_without_rendering()
    assert (
        axes.yaxis.label.get_window_extent().x1 < axes.get_yticklabels()[0].get_window_extent().x0
    )


def test_lines_are_the_medians_of_each_class(scored):
    analysis, by_layer, wrong = scored
    emitted = cross_entropy_by_layer(analysis).axes[0]
    for name, chosen in (("Correct", ~wrong), ("Wrong", wrong)):
        assert line(emitted, name).get_ydata() == pytest.approx(np.median(by_layer[chosen], 0))


def test_curves_agree_with_scikit_learn(scored):
    analysis, by_layer, wrong = scored
    aucs = [roc_auc_score(wrong, scores) for scores in by_layer.T]
    roc = line(roc_curve(analysis).axes[0], "Final layer")
    assert np.trapezoid(roc.get_ydata(), roc.get_xdata()) == pytest.approx(aucs[-1])
    assert f"{aucs[-1]:.3f}" in roc.get_label()
    low, high = (analysis.summary.as_json()[end] for end in ("auc_low", "auc_high"))
    assert f"({low:.3f} to {high:.3f})" in roc.get_label()  # as the page rounds it
    by_depth = cross_entropy_by_layer(analysis).axes[-1]
    assert by_depth.get_ylim()[0] == 0  # so a layer that points the wrong way shows
    cost, _, reliability = diagnostics(analysis).axes
    for title, row in (
        ("Final layer", analysis.metric("cross_entropy", 3)),
        ("CoCoA", analysis.metric("cocoa")),
    ):
        assert line(cost, title).get_xydata().tolist() == [[row.cost, row.auc]]
    assert line(by_depth, "Cross-entropy").get_ydata() == pytest.approx(aucs)
    brier = np.mean((analysis.examples.scores["control+trajectory"] - wrong) ** 2)
    assert f"{brier:.3f}" in line(reliability, "Control with layers").get_label()


def with_costs(analysis, costs, otherwise):
    signals = analysis.metrics["signal"].to_pylist()
    column = pa.array([costs.get(signal, otherwise) for signal in signals], pa.float64())
    index = analysis.metrics.column_names.index("cost")
    return replace(analysis, metrics=analysis.metrics.set_column(index, "cost", column))


@pytest.mark.parametrize("highest", [76, 91, 2000])
def test_the_cost_axis_fits_the_costs_and_each_mark_stands_at_its_own(scored, highest):
    costs = {"cocoa": highest, "self_consistency": highest}
    figure = diagnostics(with_costs(scored[0], costs, otherwise=76))
    axes = figure.axes[0]
    for mark in axes.lines:
        if mark.get_marker() != "None":
            assert mark.get_transform() is axes.transData
            assert set(mark.get_xdata()) <= {76, highest}
    across = axes.transData + axes.transAxes.inverted()
    (left, _), (right, _) = across.transform([(76, 0.5), (highest, 0.5)])
    assert 0 < left <= right < 1
    assert right - left > 0.75 or highest == 76
    figure.draw_without_rendering()
    for panel in figure.axes:
        legend = panel.get_legend().get_window_extent()
        assert legend.y0 >= 0 and not legend.overlaps(panel.bbox)


def test_a_users_signals_have_their_curves_and_their_cost():
    run = synthetic_run(60, 3)
    wrong = ~run.rows.predictions["correct"].to_numpy()
    scores = wrong + np.random.default_rng(0).normal(size=60)
    analysis = analyse(with_user_signals(run, {"_mine": scores, "$x$": -scores}))
    auc = roc_auc_score(wrong, scores)
    axes = roc_curve(analysis).axes[0]
    curve = line(axes, "“_mine”")
    assert np.trapezoid(curve.get_ydata(), curve.get_xdata()) == pytest.approx(auc)
    assert curve.get_label() in [text.get_text() for text in axes.get_legend().get_texts()]
    cost, risk, _ = diagnostics(with_costs(analysis, {"_mine": 9, "$x$": None}, otherwise=7)).axes
    assert line(cost, "“_mine”").get_xydata().tolist() == [[9, pytest.approx(auc)]]
    assert "“$x$”" not in [mark.get_label() for mark in cost.lines]
    assert line(risk, "“$x$”").get_ydata()[-1] == pytest.approx(wrong.mean())


def test_one_model_on_several_data_sets_gets_a_named_row_for_each():
    runs = [compared(with_info(synthetic_run(12, 3, seed=at), dataset=f"d{at}")) for at in range(3)]
    accuracy, auc, _, depth = comparison(runs).axes
    assert [tick.get_text() for tick in accuracy.texts] == ["d0", "d1", "d2"]
    points = [point.get_xydata()[0].tolist() for point in auc.lines[:3]]
    assert points == [[run.summary.auc, row] for row, run in enumerate(runs)]
    assert len({curve.get_color() for curve in depth.lines[:3]}) == 3


def test_each_class_of_the_histogram_sums_to_one(scored):
    steps = final_distribution(scored[0]).axes[0].patches
    assert [step.get_data().values.sum() for step in steps] == pytest.approx([1, 1])


def test_bars_and_heat_map_add_up_the_tokens_of_one_character():
    pieces = pieces_of(generation(["a", "", "é"], nats=[1.0, 0.5, 2.5]))
    bars = token_bars(pieces, "", "").axes[0].collections[-1].get_paths()
    first, second = (bar.get_extents().height for bar in bars)
    assert second == pytest.approx(3 * first)
    grid = heat_map(pieces, "", "").axes[0].images[0].get_array()
    assert grid.tolist() == [[4, 3, 2, 1], [12, 9, 6, 3]]


@pytest.mark.parametrize("count", [20, 500])
@pytest.mark.parametrize("draw", [token_bars, heat_map])
def test_every_token_has_a_legible_label_of_its_own(draw, count):
    words = [f" {'Wm' * (index % 4)}t{index}" for index in range(count)]
    figure = draw(pieces_of(generation(words)), "", "")
    labels = [text for axes in figure.axes for text in axes.texts if f" {text.get_text()}" in words]
    assert len(labels) == count
    assert min(label.get_fontsize() for label in labels) >= 6.5
    renderer = FigureCanvasAgg(figure).get_renderer()
    boxes = [label.get_window_extent(renderer).padded(-1).extents.tolist() for label in labels]
    assert all(figure.bbox.contains(*box[:2]) and figure.bbox.contains(*box[2:]) for box in boxes)
    left, bottom, right, top = np.array(boxes).T
    before = (right[:, None] < left) | (top[:, None] < bottom)  # (label, other label)
    assert (before | before.T | np.eye(count, dtype=bool)).all()


@pytest.mark.draws
def test_awkward_text_stays_text_whatever_the_users_matplotlib_settings():
    figures = []

    def draw(pieces):
        figures.append(token_bars(pieces, " ".join(AWKWARD), ""))
        return figures[0]

    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight"}):
        before = matplotlib.rcParams.copy()
        files = render("bars", draw, pieces_of(generation(AWKWARD)))
        assert matplotlib.rcParams.copy() == before
    labels = {text.get_text(): text for text in figures[0].axes[0].texts}
    for text in ("$x$", "$\\frac{$", "[bold]", "=1+1", "'); DROP", "\x1b[31m"):
        assert not labels[as_shown(text)].get_parse_math()
    assert Image.open(io.BytesIO(files["bars.png"])).width == 1500


def test_a_character_that_no_font_has_is_written_as_its_code_point(monkeypatch):
    assert fonts.printable("a\U000e0fff\ufffd") == "a⟨U+E0FFF⟩⟨U+FFFD⟩"
    monkeypatch.setattr(fonts, "families", lambda: [fonts.MAIN_FAMILY])
    assert fonts.printable("東京 🙂") == "⟨U+6771⟩⟨U+4EAC⟩ ⟨U+1F642⟩"


@pytest.mark.draws
@pytest.mark.filterwarnings("error:Glyph")
def test_installed_fonts_draw_what_the_main_one_lacks():
    if not any("CJK" in font.name for font in matplotlib.font_manager.fontManager.ttflist):
        pytest.skip("no CJK font is installed")
    title = "東京 مرحبا 😀"
    assert fonts.printable(title) == title
    assert fonts.width("東京", 72) == pytest.approx(2, abs=0.05)  # an em each
    assert (
        b"NotoSansCJK" in render("a", token_bars, pieces_of(generation(["a"])), title, "")["a.pdf"]
    )


def test_shades_darken_with_uncertainty_and_their_text_stays_readable():
    shades = [shade(value) for _, value in LEGEND]
    lightness = [luminance(background) + 0.05 for background, _ in shades]
    assert all(lighter / darker > 1.1 for lighter, darker in pairwise(lightness))
    for colours in shades:
        dark, light = sorted(luminance(colour) + 0.05 for colour in colours)
        assert light / dark >= 4.5  # WCAG's level AA
    assert (shade(-1e-7), shade(float("inf"))) == (shades[0], shades[-1])
