"""Train one experiment in several layouts, and draw the README's picture of their losses."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from results import ISOGRAD, measured

STEPS = 60
LAYOUTS = {
    "1 process": [],
    "2 ranks, DDP": ["cluster.nproc=2"],
    "3 ranks, FSDP, micro-batch 16": ["cluster.nproc=3", "parallelism=fsdp", "train.micro_batch_size=16"],
    "4 ranks, FSDP and tensor parallel": ["cluster.nproc=4", "parallelism=fsdp", "parallelism.tp=2"],
}
COLOURS = ("#c6dbef", "#fdae6b", "#31a354", "#08306b")
LEFT, RIGHT, TOP, BOTTOM = 56, 700, 36, 256


def losses(layout: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [ISOGRAD, "train", "+experiment=clip_digits", f"train.steps={STEPS}", *layout, f"run_dir={folder}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def picture(curves: dict[str, list[float]], largest: float) -> str:
    low, high = int(min(map(min, curves.values()))), int(max(map(max, curves.values()))) + 1

    def x(step: float) -> float:
        return round(LEFT + step / STEPS * (RIGHT - LEFT), 1)

    def y(loss: float) -> float:
        return round(BOTTOM - (loss - low) / (high - low) * (BOTTOM - TOP), 1)

    parts = ['<rect width="720" height="296" fill="white"/>']
    parts.append(
        f'<text x="{LEFT}" y="20">The loss of clip_digits. The four curves differ by at most {largest:.1e}.</text>'
    )
    for loss in range(low, high + 1):
        parts.append(f'<path d="M{LEFT} {y(loss)}H{RIGHT}" stroke="#eee"/><text x="36" y="{y(loss) + 4}">{loss}</text>')
    parts += [f'<text x="{x(n)}" y="274" text-anchor="middle">{n}</text>' for n in range(0, STEPS + 1, 10)]
    parts.append(f'<text x="{x(STEPS / 2)}" y="290" text-anchor="middle">step</text>')
    for number, (name, curve) in enumerate(curves.items()):
        stroke = f'fill="none" stroke="{COLOURS[number]}" stroke-width="{10 - 3 * number}" stroke-linejoin="round"'
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in enumerate(curve, 1))
        parts.append(f'<polyline points="{points}" {stroke}/><path d="M440 {56 + 20 * number}h28" {stroke}/>')
        parts.append(f'<text x="476" y="{60 + 20 * number}">{name}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="296" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    curves = {name: losses(layout) for name, layout in LAYOUTS.items()}
    largest = measured(
        "Largest difference", [max(max(step) - min(step) for step in zip(*curves.values(), strict=True))], ""
    )
    Path(sys.argv[1]).write_text(picture(curves, largest))
