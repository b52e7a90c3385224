import numpy as np
import PIL.Image
import pytest
import torch
from transformers import AutoModel, AutoProcessor

from isograd.data import read_files
from isograd.models.clip import build_clip, build_transform
from isograd.models.towers import ImageTower
from tests.samples import make_config, table_overrides


def prepare(table, *overrides):
    config = make_config(*table_overrides(table), *overrides)
    source = read_files(config.data).train
    clip = build_clip(config, source)
    return source, clip, build_transform(clip, config)


@pytest.mark.parametrize("option", ["data.min_crop_area=0.3", "data.flip=true", "data.shift=0.2"])
def test_augmentation_depends_on_seed_epoch_and_sample_alone(table, option):
    options = ("data.min_crop_area=1", option)
    source, _, transform = prepare(table, *options)
    samples = np.arange(20)
    together = transform.images(source, samples, epoch=2)
    assert np.array_equal(transform.images(source, samples[[7, 3]], epoch=2), together[[7, 3]])
    unaugmented = prepare(table, options[0])[2].images(source, samples, epoch=2)
    other_seed = prepare(table, *options, "seed=1")[2].images(source, samples, epoch=2)
    for other in (unaugmented, other_seed, transform.images(source, samples, epoch=3)):
        assert (other != together).any(axis=(1, 2, 3)).sum() >= 5


def test_without_augmentation_the_model_sees_what_its_own_processor_makes(table, saved_clip):
    source, clip, transform = prepare(table, f"model.path={saved_clip}", "data.augment=false")
    found = ImageTower(clip)(torch.from_numpy(transform.images(source, np.arange(9), epoch=0)))
    pictures = [PIL.Image.open(table.parent / f"images/{n}.png") for n in range(9)]
    inputs = AutoProcessor.from_pretrained(saved_clip)(text=["x"], images=pictures, return_tensors="pt")
    torch.testing.assert_close(found, AutoModel.from_pretrained(saved_clip)(**inputs).image_embeds)


def test_a_caption_that_spells_the_end_token_stays_text_and_a_long_one_keeps_its_start(table):
    _, clip, transform = prepare(table, "data.max_length=24")
    marked, long = transform.captions.tokens(["a <|endoftext|> cat", "red " + "cat " * 99])
    assert marked.index(clip.tokenizer.eos_token_id) == len(marked) - 1
    assert (len(long), long[-1]) == (24, clip.tokenizer.eos_token_id)
    assert clip.tokenizer.decode(long[1:3]) == "red cat"
