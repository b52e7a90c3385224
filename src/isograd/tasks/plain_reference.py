"""The first step's gradient as a textbook would compute it, to judge the fast path by.

One process, one forward pass of transformers' own model, every caption padded to full length,
the full logits, and autograd. It shares the data and the initial weights with training, and nothing else.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from isograd.config.schema import Config
from isograd.data.order import Order
from isograd.data.sources import open_splits
from isograd.models.clip import Fill, build_clip, build_transform


def plain_gradient(config: Config, device: torch.device, saved: Fill | None = None) -> tuple[float, dict[str, Tensor]]:
    """The loss, and the gradient by parameter name."""
    source = open_splits(config.data).train
    clip = build_clip(config, source, saved)
    samples = Order(len(source), config.train.batch_size, config.seed).samples(step=1)
    sized_images = build_transform(clip, config).images(source, samples, epoch=0)
    pixels = clip.image_processor(
        images=torch.from_numpy(sized_images),
        do_resize=False,
        do_center_crop=False,
        input_data_format="channels_first",
        return_tensors="pt",
    ).to(device)
    tokens = clip.tokenizer(
        [source.caption(sample) for sample in samples.tolist()],
        padding="max_length",
        truncation=True,
        max_length=config.data.max_length or clip.model.config.text_config.max_position_embeddings,
        split_special_tokens=True,
        return_attention_mask=True,
        return_tensors="pt",
    ).to(device)

    model = clip.model.to(device)
    logits = model(tokens["input_ids"], pixels["pixel_values"], tokens["attention_mask"]).logits_per_image
    pairs = torch.arange(len(samples), device=device)
    loss = cross_entropy(logits, pairs)
    if config.loss.symmetric:
        loss = (loss + cross_entropy(logits.T, pairs)) / 2
    loss.backward()
    return loss.item(), {name: p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}
