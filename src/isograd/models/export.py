"""Write a model, however it is sharded, as a folder that transformers loads."""

import copy
import shutil
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import CLIPProcessor

from isograd.comm.agreeing import on_main
from isograd.comm.groups import rank
from isograd.disk import hidden_beside, publish
from isograd.models.clip import Clip, Fill, read_blueprint
from isograd.models.loading import empty_model
from isograd.parallel.data_parallel import whole
from isograd.parallel.storage import allocate


def export_clip(clip: Clip, folder: Path, dtype_name: str) -> None:
    """Collective; rank 0 writes. `folder` appears complete or not at all."""
    dtype = getattr(torch, dtype_name)
    weights = {}
    for name, tensor in clip.model.state_dict().items():
        gathered = whole(tensor)
        if rank() == 0:
            weights[name] = gathered.to("cpu", dtype)
    on_main(partial(_write, clip, weights, folder))


def export_saved(description: Path, fill: Fill, folder: Path, dtype_name: str) -> None:
    blueprint = read_blueprint(str(description), dropout=None)
    allocate(model := empty_model(blueprint.config), torch.device("cpu"))
    fill(model)
    export_clip(blueprint.around(model), folder, dtype_name)


def describe_clip(clip: Clip, folder: Path) -> None:
    """All of an export but its weights."""
    clip.model.config.save_pretrained(folder)
    CLIPProcessor(image_processor=clip.image_processor, tokenizer=clip.tokenizer).save_pretrained(folder)


def _write(clip: Clip, weights: dict[str, Tensor], folder: Path) -> None:
    unfinished = hidden_beside(folder)
    with torch.device("meta"):
        plain = type(clip.model)(copy.deepcopy(clip.model.config))
    plain.load_state_dict(weights, assign=True)
    try:
        describe_clip(clip, unfinished)
        plain.save_pretrained(unfinished)
        for file in unfinished.glob("*.safetensors"):  # written for the owner's eyes only
            shutil.copymode(unfinished / "config.json", file)
        publish(unfinished, folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
