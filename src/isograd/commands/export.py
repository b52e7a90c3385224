"""`isograd export RUN`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from isograd.engine.checkpoints.locating import is_export, locate_model
from isograd.errors import IsogradError


def export(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("isograd export", description="Write a checkpoint as a transformers folder.")
    parser.add_argument("folder", type=Path, help="a run, or one checkpoint")
    parser.add_argument("--step", help="a number, or best (default: the newest)")
    parser.add_argument("--out", type=Path, help="default: RUN/export if that is free, else RUN/export-STEP")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the run's model.dtype")
    parser.add_argument("--lora", choices=("merged", "adapter"), help="default: the run's model.lora.export")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    args = parser.parse_args(arguments)
    candidates = locate_model(folder := args.folder.expanduser().absolute(), args.step)
    if is_export(candidates[0]):
        raise IsogradError(f"{args.folder} has no checkpoint. {candidates[0]} is an export already.")
    from isograd.engine import exporting

    # It looks for the checkpoint again: a live run may have pruned this one during the import.
    out = args.out and args.out.expanduser().absolute()
    exporting.export(folder, args.step, out, args.dtype, args.lora, args.trust_remote_code)
