"""A ranking as one HTML page with curves. It has no script, and loads nothing."""

import math
import statistics
from html import escape

from isograd.engine.metrics_file import read_rows
from isograd.engine.report import Ranking, shown
from isograd.engine.runs import Run

MAX_CURVES = 10
MAX_POINTS = 400

_COLOURS = (
    "#1f77b4",
    "#ff7f0e",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#e377c2",
    "#7f7f7f",
    "#bcbd22",
    "#17becf",
)
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 560, 300, 64, 28, 20
_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em; color: #222 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .8em; border-bottom: 1px solid #ddd; text-align: left }
figure { display: inline-block; margin: 1.5em 1.5em 0 0 } figcaption { font-weight: 600 }
svg text { font-size: 12px; fill: #666 } svg line { stroke: #e8e8e8 }
polyline { fill: none; stroke-width: 1.6 } polyline:hover { stroke-width: 3.5 }
"""

Curve = list[tuple[float, float]]


def as_html(ranking: Ranking, title: str) -> str:
    metrics = list(dict.fromkeys([ranking.metric, "loss", "grad_norm", "lr"]))
    curves = [_curves_of(run, metrics) for run in ranking.runs[:MAX_CURVES]]
    swatches = [f'<td style="color:{colour}">●</td>' for colour in _COLOURS] + ["<td></td>"] * len(ranking.rows)
    header = "".join(f"<th>{escape(name)}</th>" for name in ["", *ranking.header])
    rows = "\n".join(
        f"<tr>{swatch}{''.join(f'<td>{escape(shown(cell))}</td>' for cell in row)}</tr>"
        for swatch, row in zip(swatches, ranking.rows, strict=False)
    )
    charts = "\n".join(_chart(name, [of_run[name] for of_run in curves], ranking.names) for name in metrics)
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>\n'
        f"<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n<table><tr>{header}</tr>\n{rows}</table>\n{charts}\n"
        f"<p>Curves are by step, for the first {len(curves)} run(s), and averaged down to {MAX_POINTS} points.</p>"
        "</html>\n"
    )


def _curves_of(run: Run, metrics: list[str]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {name: [] for name in metrics}
    for row in read_rows(run.folder.metrics):
        for name, curve in curves.items():
            if isinstance(value := row.get(name), int | float) and math.isfinite(value):
                curve.append((row["step"], value))
    return {name: _thinned(curve) for name, curve in curves.items()}


def _thinned(curve: Curve) -> Curve:
    each = max(1, math.ceil(len(curve) / MAX_POINTS))
    parts = (curve[start : start + each] for start in range(0, len(curve), each))
    return [(part[-1][0], statistics.fmean(value for _, value in part)) for part in parts]


def _chart(metric: str, curves: list[Curve], names: list[str]) -> str:
    if not (points := [point for curve in curves for point in curve]):
        return ""
    last = max(step for step, _ in points) or 1
    low, high = min(value for _, value in points), max(value for _, value in points)
    span = (high - low) or abs(high) or 1

    def x(step: float) -> float:
        return round(_LEFT + step / last * (_WIDTH - _LEFT - _MARGIN), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (value - low) / span * (_HEIGHT - _BOTTOM - _MARGIN), 1)

    shapes = []
    for quarter in range(5):
        value, step = low + span * quarter / 4, round(last * quarter / 4)
        shapes += [
            f'<line x1="{x(0)}" x2="{x(last)}" y1="{y(value)}" y2="{y(value)}"/>',
            f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:.3g}</text>',
            f'<text x="{x(step)}" y="{_HEIGHT - 8}" text-anchor="middle">{step:,}</text>',
        ]
    for curve, name, colour in zip(curves, names, _COLOURS, strict=False):
        if curve:
            line = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
            shapes.append(f'<polyline stroke="{colour}" points="{line}"><title>{escape(name)}</title></polyline>')
            shapes.append(f'<circle fill="{colour}" r="3" cx="{x(curve[-1][0])}" cy="{y(curve[-1][1])}"/>')
    picture = f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{escape(metric)}</figcaption>{picture}</figure>"
