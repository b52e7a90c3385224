"""Two ranks of one thread beside one, on the CPU, at 64 samples a rank. Exits non-zero if the target is missed.

Two unconnected runs at once show what the machine gives: its cores may share a cache, or be one core's two threads.
"""

import dataclasses
import shlex
import sys
import tempfile
from pathlib import Path

from clip_setup import our_overrides, write_models, write_shards
from results import measured, target
from turns import isograd_side, take_turns


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        write_models(folder := Path(name))
        shards, options = write_shards(folder / "short", 6, 14), ["data.workers=0", "cluster.device=cpu"]
        sides = {
            f"{ranks} rank(s), a step": isograd_side(
                *our_overrides(folder, shards, 64 * ranks, ranks), *options, OMP_NUM_THREADS="1"
            )
            for ranks in (1, 2)
        }
        alone = sides["1 rank(s), a step"]
        command = shlex.join(map(str, alone.command))
        both = ["sh", "-c", f"(mkdir other && cd other && exec {command}) & exec {command}"]
        sides["Two unconnected runs, a step"] = dataclasses.replace(alone, command=both, step_seconds=[])
        take_turns(sides, rounds=15, steps=2)
    one, two, unconnected = (measured(name, side.step_seconds) for name, side in sides.items())
    measured("The unconnected runs' throughput over one's", [2 * one / unconnected], "x")
    return 0 if target("Throughput over one rank's", 2 * one / two, at_least=1.7) else 1


if __name__ == "__main__":
    sys.exit(main())
