import random

import cv2
import numpy as np
import pytest

from isograd.errors import ConfigError
from tests.samples import build_task


def augmented(table, *overrides):
    task = build_task(table, *overrides)
    images, source = task.encoders.transform.images, task.splits.train
    return lambda samples, epoch: np.stack([images(source.image(n), n, epoch) for n in samples])


MMCV = (
    "data.transforms=[{type:RandomResize,scale:[24,24],ratio_range:[0.7,1.5]},{type:CenterCrop,crop_size:16},"
    "{type:RandomGrayscale,prob:0.5,keep_channels:true},{type:RandomFlip,prob:0.5}]"
)


@pytest.mark.parametrize("option", ["data.min_crop_area=0.3", "data.flip=true", "data.shift=0.2", MMCV])
def test_augmentation_depends_on_seed_epoch_and_sample_alone(table, option):
    options, samples = ("data.min_crop_area=1", option), range(20)
    transform, states = augmented(table, *options), (random.getstate(), np.random.get_state()[1].tolist())
    together = transform(samples, epoch=2)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states
    np.random.seed(1), random.seed(1)
    assert np.array_equal(transform([7, 3], epoch=2), together[[7, 3]])
    unaugmented, other_seed = (
        augmented(table, *other)(samples, epoch=2) for other in (options[:1], (*options, "seed=1"))
    )
    for other in (unaugmented, other_seed, transform(samples, epoch=3)):
        assert (other != together).any(axis=(1, 2, 3)).sum() >= 5


def test_mmcv_gets_bgr_and_gives_what_it_would_alone(table):
    steps = "[{type:Resize,scale:[16,16]},{type:RandomFlip,prob:1.0},"
    steps += "{type:RandomGrayscale,prob:1.0,channel_weights:[1,0,0]}]"
    blue = cv2.resize(cv2.imread(str(table.parent / "images/3.png")), (16, 16))[:, ::-1, :1]
    assert np.array_equal(augmented(table, f"data.transforms={steps}")([3], epoch=0)[0], blue.repeat(3, axis=2))


@pytest.mark.parametrize(
    ("step", "message"),
    [("{type:Blur}", "cannot be built.*Blur"), ("{type:Normalize,mean:[0,0,0],std:[1,1,1]}", "Leave Normalize")],
)
def test_an_mmcv_list_that_cannot_work_is_refused_at_start(table, step, message):
    with pytest.raises(ConfigError, match=message):
        build_task(table, f"data.transforms=[{step}]")


def test_a_caption_that_spells_the_end_token_stays_text_and_a_long_one_keeps_its_start(table):
    encoders = build_task(table, "data.max_length=24").encoders
    tokenizer = encoders.assembly.blueprint.tokenizer
    marked, long = encoders.transform.captions.tokens(["a <|endoftext|> cat", "red " + "cat " * 99])
    assert marked.index(tokenizer.eos_token_id) == len(marked) - 1
    assert (len(long), long[-1]) == (24, tokenizer.eos_token_id)
    assert tokenizer.decode(long[1:3]) == "red cat"
