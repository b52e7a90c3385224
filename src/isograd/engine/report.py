"""Rank a folder's runs, and write them as a table."""

import csv
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isograd.engine.runs import Run
from isograd.errors import IsogradError

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Ranking:
    metric: str
    runs: list[Run]  # the best first
    names: list[str]
    header: list[str]
    rows: list[list[Any]]


def rank_runs(root: Path, runs: list[Run], metric: str | None, lowest: bool | None) -> Ranking:
    """Finished runs by `metric`, then the others, which get no place. Columns are the keys that differ."""
    finished = [run for run in runs if run.status == "finished"] or runs
    chosen = metric or Counter(run.objective_name() for run in finished).most_common(1)[0][0]
    known = sorted({name for run in runs for name in run.metrics})
    if metric and metric not in known:
        raise IsogradError(f"No run has the metric {metric}. They have: {', '.join(known)}.")
    sign = 1 if ("loss" in chosen if lowest is None else lowest) else -1

    def placed(run: Run) -> bool:
        return run.status == "finished" and run.value(chosen) is not None

    runs = sorted(runs, key=lambda run: (not placed(run), sign * (run.value(chosen) or 0)))
    keys = [
        key
        for key in dict.fromkeys(key for run in runs for key in run.settings)
        if key != "run_dir" and any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)
    ]
    names = [str(run.folder.root.relative_to(root)) for run in runs]
    rows = [
        [
            place if placed(run) else "",
            name,
            "" if run.value(chosen) is None else run.value(chosen),
            run.status,
            run.metrics.get("step", 0),
            *(_cell(run.settings.get(key)) for key in keys),
        ]
        for place, (run, name) in enumerate(zip(runs, names, strict=True), 1)
    ]
    return Ranking(chosen, runs, names, ["place", "run", chosen, "status", "steps", *keys], rows)


def shown(cell: Any) -> str:
    text = f"{cell:.6g}" if isinstance(cell, float) else str(cell)
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def as_text(ranking: Ranking) -> str:
    table = [[shown(cell) for cell in row] for row in (ranking.header, *ranking.rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def write_csv(ranking: Ranking, file: Path) -> None:
    with file.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        for row in (ranking.header, *ranking.rows):
            # A spreadsheet would run text that looks like a formula.
            csv.writer(stream).writerow(
                f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row
            )


def _cell(value: Any) -> Any:
    plain = isinstance(value, str | int | float) and not isinstance(value, bool)
    return value if plain else json.dumps(value, ensure_ascii=False, default=str)
