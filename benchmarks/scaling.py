"""Two ranks of one thread beside one, on the CPU, at 64 samples a rank. Exits non-zero if the target is missed."""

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
        take_turns(sides, rounds=9)
    one, two = (measured(name, side.step_seconds) for name, side in sides.items())
    return 0 if target("Throughput over one rank's", 2 * one / two, at_least=1.7) else 1


if __name__ == "__main__":
    sys.exit(main())
