"""Bring an image to the model's size. Pixels stay bytes until they reach the device."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from isograd.config.schema import DataConfig
from isograd.data.randomness import derive_key, uniform_draws
from isograd.data.sources import Image, PairSource
from isograd.errors import ConfigError, IsogradError

_DRAWS_PER_IMAGE = 7
_MAX_STRETCH = 4 / 3


class ImageTransform:
    def __init__(self, processor: Any, side: int, config: DataConfig, seed: int) -> None:
        self._processor = processor
        self._side = side
        self._config = config
        self._seed = seed
        noise = np.random.default_rng(0).integers(0, 256, (side, side + 8, 3), dtype=np.uint8)
        if (shape := self._processed(noise).shape[:2]) != (side, side):
            raise ConfigError(
                "model.path",
                f"The model takes {side} x {side} images, but its processor makes {shape[0]} x {shape[1]}. "
                "Correct the size and crop_size of its image processor.",
            )
        square = noise[:, :side]
        self._keeps_fitting_images = np.array_equal(self._processed(square), square)

    def __call__(self, source: PairSource, samples: NDArray[np.int64], epoch: int | None) -> NDArray[np.uint8]:
        """[samples, 3, side, side]. Augmented by (seed, epoch, sample), unless `epoch` is None."""
        draws = None
        if epoch is not None and self._config.augment:
            key = derive_key(self._seed, "augment", epoch)
            draws = uniform_draws(key, samples, _DRAWS_PER_IMAGE).tolist()
        pixels = np.empty((len(samples), 3, self._side, self._side), np.uint8)
        for row, sample in enumerate(samples.tolist()):
            image = _as_rgb(source.image(sample), sample)
            if draws is not None:
                image = self._augmented(image, draws[row])
            elif not (self._keeps_fitting_images and image.shape[:2] == (self._side, self._side)):
                image = self._processed(image)
            pixels[row] = image.transpose(2, 0, 1)
        return pixels

    def _processed(self, image: Image) -> Image:
        batch = self._processor(
            images=np.array(image),
            do_rescale=False,
            do_normalize=False,
            input_data_format="channels_last",
            return_tensors="pt",
        )
        return batch["pixel_values"][0].permute(1, 2, 0).numpy()

    def _augmented(self, image: Any, draws: Sequence[float]) -> Image:
        *crop_draws, flip, across, down = draws
        image = _crop(image, self._config.min_crop_area, *crop_draws)
        size = (self._side, self._side)
        if image.shape[:2] != size:
            shrinks = min(image.shape[:2]) > self._side
            image = cv2.resize(image, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)
        if self._config.flip and flip < 0.5:
            image = cv2.flip(image, 1)
        if reach := round(self._config.shift * self._side):
            padded = cv2.copyMakeBorder(image, reach, reach, reach, reach, cv2.BORDER_CONSTANT, value=0)
            top, left = int(down * (2 * reach + 1)), int(across * (2 * reach + 1))
            image = padded[top : top + self._side, left : left + self._side]
        return image


def _crop(image: Image, min_area: float, size: float, shape: float, across: float, down: float) -> Image:
    """A box with `min_area` to all of the largest square's area, stretched only as far as still fits."""
    height, width = image.shape[:2]
    area = min_area + size * (1 - min_area)
    stretch = min(_MAX_STRETCH, 1 / area) ** (2 * shape - 1)
    box_width = max(1, round(min(height, width) * math.sqrt(area * stretch)))
    box_height = max(1, round(min(height, width) * math.sqrt(area / stretch)))
    top, left = int(down * (height - box_height + 1)), int(across * (width - box_width + 1))
    return image[top : top + box_height, left : left + box_width]


def _as_rgb(image: Any, sample: int) -> Image:
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,)):
        raise IsogradError(
            f"The reader gave sample {sample} as {image.dtype} {list(image.shape)}. "
            "An image must be uint8, [height, width, 3] or [height, width]."
        )
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2RGB), np.uint8) if image.ndim == 2 else image
