"""`isograd report FOLDER`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from isograd.engine.report import as_text, rank_runs, write_csv
from isograd.engine.report_page import as_html
from isograd.engine.runs import find_runs, read_run
from isograd.errors import IsogradError


def report(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("isograd report", description="Rank the runs in a folder, as text, CSV and HTML.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--metric", help="what to rank by (default: the runs' objective)")
    parser.add_argument("--best", choices=("lowest", "highest"), help="default: lowest for a loss, else highest")
    parser.add_argument("--out", type=Path, help="where to write report.csv and report.html (default: the folder)")
    args = parser.parse_args(arguments)
    if not args.folder.is_dir():
        raise IsogradError(f"{args.folder} is not a folder.")
    out = args.out or args.folder
    try:
        runs = []
        for folder in find_runs(args.folder):
            try:
                runs.append(read_run(folder))
            except IsogradError as error:
                print(f"Left out: {error}", file=sys.stderr)
        if not runs:
            raise IsogradError(f"{args.folder} holds no run.")
        ranking = rank_runs(args.folder, runs, args.metric, args.best and args.best == "lowest")
        print(as_text(ranking))
        out.mkdir(parents=True, exist_ok=True)
        write_csv(ranking, out / "report.csv")
        page = as_html(ranking, args.folder.resolve().name)
        (out / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise IsogradError(f"{error.filename}: {error.strerror}.") from error
    print(f"\nWritten: {out / 'report.csv'} and {out / 'report.html'}")
