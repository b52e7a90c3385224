"""Whole `sft` steps of SmolLM2-135M-Instruct on multi-turn conversations, beside trl's `SFTTrainer`.

Every step has the same eight conversations. All sides use fp32: trl's default, bf16, is many times slower on most CPUs.
Exits non-zero if a target is missed.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from turns import take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 8
MIN_SPEEDUP = 1.3
WORDS = "the a of river stone light small city morning walks under green table quickly because friend music"
SETTINGS = {
    "trl, defaults": {},
    "trl, no recomputation": {"gradient_checkpointing": False, "assistant_only_loss": True},
    "trl, and one row a pass": {
        "gradient_checkpointing": False,
        "assistant_only_loss": True,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": BATCH,
    },
}


def conversations() -> list[dict[str, Any]]:
    dice = random.Random(0)

    def say(role: str, least: int, most: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(dice.choices(WORDS.split(), k=dice.randint(least, most)))}

    turns = [dice.randint(2, 4) for _ in range(BATCH)]
    return [{"messages": [m for _ in range(n) for m in (say("user", 15, 45), say("assistant", 8, 22))]} for n in turns]


def ours(folder: Path, between_steps: Callable[[], None]) -> None:
    from isograd.config.schema import Config, DataConfig, LossConfig, ModelConfig, OptimConfig, TrainConfig
    from isograd.engine import recorder, training
    from isograd.launch.process import Process

    def record(self: Any, row: dict[str, float], record: Any = recorder._MainRecorder.record) -> None:
        record(self, row)
        if row["step"] == 1:
            print(f"{row['trained_tokens']} of a step's {row['tokens']} tokens are trained.", file=sys.stderr)
        between_steps()

    recorder._MainRecorder.record = record
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, conversations())))
    config = Config(
        str(folder / "run"),
        model=ModelConfig(MODEL),
        data=DataConfig(kind="chat", path=str(folder / "chats.jsonl"), workers=0),
        loss=LossConfig("cross_entropy"),
        optim=OptimConfig(lr=2e-5),
        train=TrainConfig(BATCH, steps=999, precision="fp32"),
    )
    training.train(config, Process(device="cuda:0" if torch.cuda.is_available() else "cpu"))


def theirs(folder: Path, settings: dict[str, Any], between_steps: Callable[[], None]) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Turns(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            between_steps()

    options = {"bf16": False, "model_init_kwargs": {"dtype": "float32"}, "max_steps": 999, "disable_tqdm": True}
    config = SFTConfig(str(folder), use_cpu=not torch.cuda.is_available(), **options, **settings)
    SFTTrainer(MODEL, config, train_dataset=Dataset.from_list(conversations()), callbacks=[Turns()]).train()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        peers = {side: partial(theirs, Path(name), settings) for side, settings in SETTINGS.items()}
        results = take_turns({"isograd": partial(ours, Path(name)), **peers}, args.rounds)
    own, defaults = results.pop("isograd"), results["trl, defaults"]
    best = min(result.median for result in results.values())
    print(f"{defaults.median / own.median:.2f}x as fast as trl's defaults, and {best / own.median:.2f}x its best.")
    return 0 if defaults.median >= MIN_SPEEDUP * own.median and own.peak_mb <= defaults.peak_mb else 1


if __name__ == "__main__":
    sys.exit(main())
