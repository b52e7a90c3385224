"""A task whose replies a program can check: given a digit, write the next one."""

from collections.abc import Mapping
from typing import Any

from isograd.config.schema import DataConfig
from isograd.data.opening import refuse_paths
from isograd.data.rollouts import Rollouts
from isograd.data.sources import Splits


def read_successors(config: DataConfig) -> Splits:
    refuse_paths(config, "this dataset", "path", "eval_path")
    prompts = [{"messages": [{"role": "user", "content": f"{n}+1"}], "answer": str(n + 1)} for n in range(8)]
    return Splits(Rollouts(prompts))


def starts_with_answer(record: Mapping[str, Any]) -> float:
    """1 if the reply starts with the record's `answer`, and else 0."""
    return float((record["messages"][-1]["content"] or "").lstrip().startswith(str(record["answer"])))
