"""Runs' curves, laid out once for the page's SVG and for `reward.png`."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from reward_server.files import atomic_path
from training.evaluation.held_out import HEADLINE
from training.evaluation.rows import JUDGE_REWARD, REWARD_ERROR_RATE, TERM_PREFIX, figure_in
from training.evaluation.statistics.figures import figure_named
from training.report.runs import RunView
from training.supervised.by_ear import LOSS, RECORDING_ERROR_RATE

WIDTH, HEIGHT = 340, 190
LEFT, RIGHT, TOP, BOTTOM = 46, 322, 8, 168  # the edges of the plot, within the picture
_MOST_POINTS = 300  # of a line
_LEAST_SPAN = 0.05  # of an axis, as a share of its values, so that noise does not look like a trend

Points = list[tuple[float, float]]
RowValue = Callable[[Mapping[str, Any]], float | None]  # of a row of a checkpoint's evaluation


class RunCurve(NamedTuple):
    """One run's part of a chart."""

    run: int
    steps: Points  # each step's value
    trend: Points  # their moving mean
    held_out: Points
    judged: Points  # the held-out texts, as an independent judge heard them


class _Wanted(NamedTuple):
    title: str
    metric: str | None
    held_out: RowValue | None = None
    judged: RowValue | None = None


class Chart(NamedTuple):
    """Curves whose points, like the ticks' places, are in the picture's own units."""

    title: str
    curves: list[RunCurve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    joins: list[float]  # where a run was forked


def run_charts(runs: Sequence[RunView]) -> list[Chart]:
    """Return a chart for each metric that any of the runs has."""
    metric_names = {name: None for run in runs for row in run.metrics for name in row}
    terms = [name for name in metric_names if name.startswith(TERM_PREFIX)]
    wanted = [
        _Wanted("Loss", LOSS, _figure(LOSS)),
        _Wanted("Error against the recordings", None, _figure(RECORDING_ERROR_RATE)),
        _Wanted("Reward", "reward", _figure("reward"), _figure(JUDGE_REWARD)),
        _Wanted("Error rate", "error_rate", _rewards_error_rate, _judges_error_rate),
        *(_Wanted(figure_named(name).title, name, _figure(name)) for name in terms),
        _Wanted("Entropy", "entropy"),
        _Wanted("KL from the initial policy", "kl"),
        _Wanted("Length in tokens", "tokens", _figure("token_count")),
        _Wanted("Gradient norm", "grad_norm"),
        _Wanted("Share of groups that tie", "no_spread_share"),
        _Wanted("Seconds to generate", "generate_seconds"),
        _Wanted("Seconds for rewards", "reward_seconds"),
        _Wanted("Seconds to update", "update_seconds"),
    ]
    for name in ("similarity", "quality", "pitch_range", "speaking_rate"):
        wanted.append(_Wanted(figure_named(name).title, None, _figure(name)))
    evaluations = [each for run in runs for each in run.held_out.evaluations.values()]
    set_names = {row["set"]: None for each in evaluations for row in each.rows() if "set" in row}
    for name in set_names:
        rates = (_in_set(name, rate) for rate in (_rewards_error_rate, _judges_error_rate))
        wanted.append(_Wanted(f"Error rate: {name}", None, *rates))

    joins = sorted({step for run in runs for step, _ in run.joins})
    charts = []
    for title, metric, *values in wanted:
        held_out, judged = (_held_out_points(runs, value_of) for value_of in values)
        curves = [
            _curve(number, run, metric, held_out[number], judged[number])
            for number, run in enumerate(runs)
        ]
        if curves := [curve for curve in curves if curve.steps or curve.held_out]:
            charts.append(_laid_out(title, curves, joins, with_each_step=len(runs) == 1))
    return charts


def write_plot(path: Path, run: RunView) -> None:
    """Write the page's first two charts, of the reward or loss and the error, as a picture."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, chart in zip(figure.subplots(1, 2), run_charts([run]), strict=False):
        (curve,) = chart.curves
        axes.plot(*zip(*curve.steps, strict=True), color="C0", alpha=0.3, label="each step")
        axes.plot(*zip(*curve.trend, strict=True), color="C0", label="moving mean")
        axes.plot(*zip(*curve.held_out, strict=True), "o:", color="C1", label="held out")
        if curve.judged:
            axes.plot(*zip(*curve.judged, strict=True), "s--", color="C2", label="by the judge")
        for x in chart.joins:
            axes.axvline(x, color="gray", linestyle="--")
        axes.set_xticks(*zip(*chart.x_ticks, strict=True))
        axes.set_yticks(*zip(*chart.y_ticks, strict=True))
        axes.set(title=chart.title, xlabel="step", ylim=(BOTTOM + TOP, 0))
    figure.axes[1].legend(frameon=False)
    with atomic_path(path) as draft:
        figure.savefig(draft, dpi=120)


def _figure(name: str) -> RowValue:
    return partial(figure_in, figure=name)


def _rewards_error_rate(row: Mapping[str, Any]) -> float | None:
    return row.get(REWARD_ERROR_RATE, row.get(HEADLINE))


def _judges_error_rate(row: Mapping[str, Any]) -> float | None:
    return row[HEADLINE] if JUDGE_REWARD in row else None


def _in_set(set_name: str, value_of: RowValue) -> RowValue:
    return lambda row: value_of(row) if row.get("set") == set_name else None


def _held_out_points(runs: Sequence[RunView], value_of: RowValue | None) -> list[Points]:
    """Return each run's means, over the texts that have the value at every point of the chart."""
    if value_of is None:
        return [[] for _ in runs]
    values = {}  # by run and step, and then by text
    for number, run in enumerate(runs):
        for step in run.held_out.steps:
            rows = run.held_out.evaluations[step].rows()
            by_text = {(place, row["text"]): value_of(row) for place, row in enumerate(rows)}
            if any(map(_is_number, by_text.values())):
                values[number, step] = by_text
    lacking = {
        text for each in values.values() for text, value in each.items() if not _is_number(value)
    }
    points: list[Points] = [[] for _ in runs]
    for (number, step), by_text in values.items():
        if shared := [value or 0.0 for text, value in by_text.items() if text not in lacking]:
            points[number].append((float(step), statistics.fmean(shared)))
    return points


def _curve(
    number: int, run: RunView, metric: str | None, held_out: Points, judged: Points
) -> RunCurve:
    steps = [
        (row["step"], row[metric]) for row in run.metrics if metric and _is_number(row.get(metric))
    ]
    return RunCurve(number, steps, _moving_mean(steps), held_out, judged)


def _is_number(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _moving_mean(points: Points) -> Points:
    window = max(len(points) // 10, 1)
    if not points:
        return []
    columns = (
        np.convolve(column, np.ones(window) / window, "valid") for column in np.array(points).T
    )
    return list(zip(*columns, strict=True))


def _laid_out(
    title: str, curves: list[RunCurve], joins: list[int], *, with_each_step: bool
) -> Chart:
    if not with_each_step:
        curves = [curve._replace(steps=[]) for curve in curves]
    points = np.array([point for curve in curves for point in itertools.chain(*curve[1:])])
    last_step = max(points[:, 0].max(), 1)
    x_ticks = MaxNLocator(5, integer=True).tick_values(0, last_step)
    low, high = points[:, 1].min(), points[:, 1].max()
    if low == high == 0:
        high = 1
    margin = max(max(abs(high) * _LEAST_SPAN, 1e-3) - (high - low), 0) / 2
    y_ticks = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low - margin, high + margin)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, [y_ticks[0], y_ticks[-1]], [BOTTOM, TOP])), 1)

    def placed(line: Points) -> Points:
        return [(x(step), y(value)) for step, value in line[:: len(line) // _MOST_POINTS + 1]]

    return Chart(
        title,
        [RunCurve(curve.run, *map(placed, curve[1:])) for curve in curves],
        [(x(step), f"{step:.0f}") for step in x_ticks if 0 <= step <= last_step],
        [(y(value), f"{round(value, 6) + 0:g}") for value in y_ticks],
        [x(step) for step in joins if step <= last_step],
    )
