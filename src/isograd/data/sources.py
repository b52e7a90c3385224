"""What a reader returns: image-text pairs that can be read by index."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isograd.config.schema import DataConfig
from isograd.config.targets import resolve_target
from isograd.errors import ConfigError, IsogradError

Image = NDArray[np.uint8]  # [height, width, 3] in RGB, or [height, width]

_CAPTIONS_IN_FINGERPRINT, _IMAGES_IN_FINGERPRINT = 100_000, 256


class PairSource(ABC):
    """Pairs by index. Every rank must get the same answers, every time."""

    class_prompts: Sequence[Sequence[str]] = ()
    """For zero-shot accuracy: the captions that describe each class. Needs `label`."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def image(self, index: int) -> Image: ...

    @abstractmethod
    def caption(self, index: int) -> str: ...

    def label(self, index: int) -> int:
        """The sample's place in `class_prompts`."""
        return -1

    def image_name(self, index: int) -> str:
        """Samples with the same name show the same image, which retrieval then counts as one."""
        return str(index)

    def fingerprint(self) -> str:
        """Changes with the content, so that a run does not resume on other data. By default, of an even sample."""
        digest = hashlib.sha256()
        for index in spread(len(self), _CAPTIONS_IN_FINGERPRINT):
            digest.update(f"{self.caption(index)}\0".encode(errors="surrogatepass"))
        for index in spread(len(self), _IMAGES_IN_FINGERPRINT):
            digest.update(np.ascontiguousarray(self.image(index)).data)
        return digest.hexdigest()


class Splits(NamedTuple):
    train: PairSource
    eval: PairSource | None = None


class LabelledImages(PairSource):
    """Images in memory, with one caption for each class."""

    def __init__(self, images: NDArray[np.uint8], labels: NDArray[np.integer], captions: Sequence[str]) -> None:
        self._images = images
        self._labels = labels
        self._captions = captions
        self.class_prompts = [[caption] for caption in captions]

    def __len__(self) -> int:
        return len(self._images)

    def image(self, index: int) -> Image:
        return self._images[index]

    def caption(self, index: int) -> str:
        return self._captions[self.label(index)]

    def label(self, index: int) -> int:
        return int(self._labels[index])

    def fingerprint(self) -> str:
        digest = hashlib.sha256("\0".join(self._captions).encode())
        for array in (self._labels.astype("<i8"), self._images):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def open_splits(config: DataConfig) -> Splits:
    splits = resolve_target("data", config._target_, config.args)(config, **config.args)
    if not isinstance(splits, Splits):
        raise ConfigError(
            "data._target_",
            f"data._target_={config._target_} returned a {type(splits).__name__}. It must return isograd.data.Splits.",
        )
    if splits.eval and splits.eval.class_prompts:
        _check_classes(splits.eval)
    return splits


def _check_classes(source: PairSource) -> None:
    """Now, because evaluation may come only after all the training."""
    if any(isinstance(prompts, str) or not prompts for prompts in source.class_prompts):
        raise IsogradError("The reader's class_prompts must hold a list of one or more captions for each class.")
    classes = len(source.class_prompts)
    for index in spread(len(source), 100_000):
        if not 0 <= (label := source.label(index)) < classes:
            raise IsogradError(f"The reader labels evaluation sample {index} as {label}, but has {classes} classes.")


def refuse_paths(config: DataConfig, dataset: str, *keys: str) -> None:
    """A built-in dataset must not let the user believe that it reads their files."""
    for key in keys:
        if getattr(config, key) is not None:
            raise ConfigError(
                f"data.{key}", f"data.{key} is set, but {dataset} does not read it. Use +experiment=clip for a table."
            )


def spread(size: int, most: int) -> range:
    """At most `most` indices, evenly spread over `size` samples."""
    return range(0, size, max(1, -(-size // most)))
