"""Whole runs of all-MiniLM-L6-v2 on WordNet at batch 512, beside sentence-transformers' trainer and its cached loss.

From the command to its exit, with dropout on, the same pairs, and the model saved. It is downloaded beforehand.
Exits non-zero if the target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from results import measured, target
from turns import STEP_LINE, Side, isograd_side, take_turns

MODEL, BATCH, RATE = "sentence-transformers/all-MiniLM-L6-v2", 512, 1e-4


def train_peer(file: Path, mini_batch: int) -> None:
    import datasets
    import torch
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
    from transformers import TrainerCallback

    class Telling(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            print(STEP_LINE)

    model, pairs = (
        SentenceTransformer(MODEL),
        datasets.Dataset.from_list([*map(json.loads, file.read_text().splitlines())]),
    )
    options = {"num_train_epochs": 1, "learning_rate": RATE, "bf16": torch.cuda.is_available(), "report_to": "none"}
    arguments = SentenceTransformerTrainingArguments("run", per_device_train_batch_size=BATCH, **options)
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=mini_batch)
    SentenceTransformerTrainer(model, arguments, pairs, loss=loss, callbacks=[Telling()]).train()


def write_pairs(file: Path, count: int) -> None:
    from isograd.config.schema import DataConfig
    from isograd.data import read_wordnet
    from isograd.data.order import Order

    source = read_wordnet(DataConfig(kind="text"), held_out=2000).train
    chosen = Order(len(source), count, seed=0).samples(1).tolist()
    file.write_text("\n".join(json.dumps({"anchor": source.anchor(n), "positive": source.positive(n)}) for n in chosen))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        train_peer(Path(args.peer[0]), int(args.peer[1]))
        return 0
    # Or else the side that goes first would fetch the files, and read the libraries from disk, for all.
    fetching = f"from sentence_transformers import SentenceTransformer as load; load({MODEL!r})"
    subprocess.run([sys.executable, "-c", fetching], check=True)
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(file := Path(folder, "pairs.jsonl"), args.steps * BATCH)
        ours = [
            "+experiment=embed",
            f"model.path={MODEL}",
            f"data.path={file}",
            f"train.batch_size={BATCH}",
            f"optim.lr={RATE}",
        ]
        sides = {
            "isograd": isograd_side(*ours, "train.micro_batch_size=32", "train.kept_micro_batches=16"),
            "isograd, one micro-batch kept": isograd_side(*ours, "train.micro_batch_size=32"),
            "sentence-transformers, defaults": Side([sys.executable, Path(__file__).absolute(), "--peer", file, 32]),
            "sentence-transformers, mini-batch 16": Side(
                [sys.executable, Path(__file__).absolute(), "--peer", file, 16]
            ),
        }
        take_turns(sides, args.steps - 2, to_the_end=True)
    for name, side in sides.items():
        measured(f"A step: {name}, {side.peak_mb:,.0f} MB", side.step_seconds)
    ours, _, defaults, _ = (measured(f"The run: {name}", [side.total_seconds]) for name, side in sides.items())
    return 0 if target("The run's speed over its defaults", defaults / ours, at_least=2.3) else 1


if __name__ == "__main__":
    sys.exit(main())
