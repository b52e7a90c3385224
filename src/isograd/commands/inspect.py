"""`isograd inspect OVERRIDES`."""

import argparse
from collections.abc import Sequence
from functools import partial

from isograd.commands.composing import compose_and_call
from isograd.config.schema import Config
from isograd.errors import ConfigError


def inspect(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "isograd inspect",
        usage="%(prog)s [--record RECORD] model.path=MODEL data.path=FILE [OVERRIDES]",
        description="Print a rollout record with its trained tokens and advantages. It takes the overrides of train.",
        allow_abbrev=False,
    )
    parser.add_argument("--record", help="its record_id, or its number from 1 (default: the first)")
    args, overrides = parser.parse_known_args(arguments)
    chosen = any(word.startswith(("+experiment=", "--config-path", "-cp")) for word in overrides)
    compose_and_call(partial(_inspect, args.record), overrides if chosen else ["+experiment=sft", *overrides])


def _inspect(record: str | None, config: Config) -> None:
    if config.data.kind != "chat":
        raise ConfigError("data.kind", "isograd inspect shows rollout records. Use +experiment=sft or grpo.")
    from isograd.engine import inspection

    inspection.inspect(record, config)
