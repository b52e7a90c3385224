"""Write a model, however it is sharded, as a folder that transformers loads."""

import copy
import shutil
from pathlib import Path

import torch
from transformers import CLIPProcessor

from isograd.comm.groups import rank
from isograd.models.clip import Clip
from isograd.parallel.data_parallel import whole


def export_clip(clip: Clip, folder: Path, dtype_name: str) -> None:
    """Collective; rank 0 writes. `folder` appears complete or not at all."""
    dtype = getattr(torch, dtype_name)
    weights = {}
    for name, tensor in clip.model.state_dict().items():
        gathered = whole(tensor)
        if rank() == 0:
            weights[name] = gathered.to("cpu", dtype, copy=True)
    if rank() != 0:
        return
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    with torch.device("meta"):
        plain = type(clip.model)(copy.deepcopy(clip.model.config))
    plain.load_state_dict(weights, assign=True)
    plain.save_pretrained(partial)
    CLIPProcessor(image_processor=clip.image_processor, tokenizer=clip.tokenizer).save_pretrained(partial)
    partial.rename(folder)
