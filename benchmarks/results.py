"""Print what a benchmark has measured, and keep it for the table that `run_all.py` writes."""

import json
import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

ISOGRAD = str(Path(sys.executable).with_name("isograd"))
FILE_VARIABLE = "BENCHMARK_ROWS"


def measured(what: str, values: Sequence[float], unit: str = "s") -> float:
    """Returns the median."""
    median = statistics.median(values)
    spread = f"{min(values):,.4g} to {max(values):,.4g}, n={len(values)}" if len(values) > 1 else ""
    _keep(what, f"{median:,.4g} {unit}", spread)
    return median


def target(what: str, value: float, at_least: float | None = None, at_most: float | None = None) -> bool:
    met = value >= at_least if at_most is None else value <= at_most
    bound = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    _keep(f"**{what}**", f"**{value:.3g}**", f"{bound}: {'met' if met else 'MISSED'}")
    return met


def _keep(*cells: str) -> None:
    print(f"{cells[0].strip('*'):64} {cells[1].strip('*'):>12}  {cells[2]}", flush=True)
    if file := os.environ.get(FILE_VARIABLE):
        with Path(file).open("a") as rows:
            rows.write(json.dumps(cells) + "\n")
