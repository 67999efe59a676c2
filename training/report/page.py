"""One HTML page that says whether training helped. It has no script and loads nothing."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from reward_server.errors import InputError
from reward_server.files import atomic_path
from training.evaluation.held_out import HEADLINE
from training.evaluation.statistics.comparison import (
    PairedComparison,
    all_warnings,
    default_headline,
    on_shared_texts,
)
from training.evaluation.statistics.figures import REPORTED_FIGURES, Evaluation, figure_named
from training.report import curves
from training.report.examples import example_sections
from training.report.runs import RunView, differing_settings
from training.supervised.screening import describe_screening

_CONFUSIONS_SHOWN = 12
_BINS = 10
# A rate has one bin for exactly 0, and its last bin has no upper end.
_RATE_EDGES = np.array([0, 1e-9, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, np.inf])
_RATE_LABELS = ["0", "<5", "<10", "<15", "<20", "<30", "<50", "50+"]


class _Histogram(NamedTuple):
    bins: list[tuple[str, list[float]]]  # a label, and the share of each evaluation's texts
    tallest: float


def write_report(
    path: Path,
    title: str,
    evaluations: Sequence[Evaluation],
    comparisons: Sequence[PairedComparison],
    headline: str,
    plot: Path | None = None,
    run_sections: Any = None,
) -> None:
    """Write the page. The first of several evaluations is the baseline.

    `plot` is a PNG of a run's training curves. `run_sections` is a template's module, whose
    macros `head`, `opening` and `training` go into the page. With it, there may be no evaluation.
    """
    measured = [name for evaluation in evaluations for name in evaluation.table.estimates]
    names = [name for name in (headline, *REPORTED_FIGURES, *measured) if name in measured]
    figures = {name: figure_named(name) for name in names}
    histograms = {
        name: _histogram(evaluations, name)
        for name in (headline, "reward", "duration", "similarity", "quality", "pitch_range")
        if name in figures
    }
    page = (
        _environment()
        .get_template("report.html")
        .render(
            run_sections=run_sections,
            title=title,
            evaluations=evaluations,
            comparisons=comparisons,
            headline=headline,
            warnings=all_warnings(evaluations, comparisons),
            figures=figures,
            curves=plot.read_bytes() if plot else None,
            histograms=histograms,
            confusions_shown=_CONFUSIONS_SHOWN,
            sections=example_sections(evaluations, comparisons, headline) if evaluations else {},
        )
    )
    with atomic_path(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def write_run_report(path: Path, runs: Sequence[RunView]) -> None:
    """Write a page of runs. Each is compared with the first, if their texts are the same."""
    notes: list[str] = []
    headline = HEADLINE
    if len(runs) == 1:
        (run,) = runs
        title = f"{run.settings['model']} on held-out texts"
        comparisons = [run.comparison] if run.comparison else []
        evaluations = [run.held_out.evaluations[0]] if run.held_out.steps else []
        if run.comparison:
            evaluations = [run.comparison.baseline, run.comparison.other]
    else:
        title = f"{len(runs)} runs on held-out texts"
        latest = [evaluation for run in runs if (evaluation := run.latest())]
        headline = default_headline(latest, by_sound=True)
        alike, apart = latest[:1], []
        for other in latest[1:]:
            try:
                shared = on_shared_texts([*alike, other])
                _ = PairedComparison(shared[0], shared[-1], headline).verdict
                alike.append(other)
            except InputError as error:
                apart.append(other)
                notes.append(f"{other.name} is not compared with {latest[0].name}. {error}")
        alike = on_shared_texts(alike) if alike else []
        comparisons = [PairedComparison(alike[0], other, headline) for other in alike[1:]]
        evaluations = alike + apart

    template = _environment().get_template("runs.html")
    sections = template.make_module(
        {
            "runs": runs,
            "notes": notes,
            "describe_screening": describe_screening,
            "plot": curves,
            "charts": curves.run_charts(runs),
            "settings": differing_settings(runs),
            "rollouts": [run.best_and_worst() for run in runs],
        }
    )
    write_report(path, title, evaluations, comparisons, headline, run_sections=sections)


def _environment() -> jinja2.Environment:
    """Return what renders the templates."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("training.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = _data_url
    return environment


def _data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _histogram(evaluations: Sequence[Evaluation], figure: str) -> _Histogram:
    series = []
    for evaluation in evaluations:
        values = evaluation.table.ratios(figure).per_text()
        series.append(values[~np.isnan(values)])
    if REPORTED_FIGURES[figure].percent:
        edges = _RATE_EDGES
        labels = _RATE_LABELS
    else:
        edges = np.histogram_bin_edges(np.concatenate(series), _BINS)
        labels = [
            f"{(low + high) / 2:.{1 if high >= 10 else 2}f}"
            for low, high in itertools.pairwise(edges)
        ]
    # [evaluations, bins]
    shares = np.array([np.histogram(values, edges)[0] / max(len(values), 1) for values in series])
    return _Histogram(list(zip(labels, shares.T.tolist(), strict=True)), shares.max())
