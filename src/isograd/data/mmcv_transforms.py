"""Augment with a list of mmcv's transforms."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from isograd.data.sources import Image
from isograd.errors import ConfigError, one_line


class MmcvTransforms:
    def __init__(self, steps: Sequence[Mapping[str, Any]]) -> None:
        try:
            from mmcv.transforms import Compose
        except ImportError as error:
            raise ConfigError("data.transforms", f"data.transforms needs isograd's mmcv extra: {error}.") from error
        try:
            self._pipeline = Compose([_with_tuples(step) for step in steps])
        except Exception as error:
            raise _refusal(f"cannot be built: {one_line(error)}") from error

    def __call__(self, image: Image, key: int) -> Image:
        """They draw from the global generators, which are seeded for this sample and then put back."""
        states = random.getstate(), np.random.get_state()
        random.seed(key)
        np.random.seed(divmod(key, 2**32))
        try:
            # mmcv's images are BGR.
            results = self._pipeline({"img": image[..., ::-1].copy(), "img_shape": image.shape[:2]})
        except Exception as error:
            raise _refusal(f"fails on an image of shape {image.shape}: {one_line(error)}") from error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        result = (results or {}).get("img")
        if not isinstance(result, np.ndarray) or result.dtype != np.uint8:
            raise _refusal("must leave an image of bytes. Leave Normalize and ToTensor out: the model's own are used.")
        return np.ascontiguousarray(
            result[..., ::-1] if result.ndim == 3 and result.shape[2] == 3 else result.squeeze()
        )


def _refusal(reason: str) -> ConfigError:
    return ConfigError("data.transforms", f"data.transforms {reason}")


def _with_tuples(value: Any, name: str = "") -> Any:
    """mmcv insists on tuples for sizes and ranges, and YAML has none."""
    if isinstance(value, Mapping):
        return {key: _with_tuples(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        numbers = name != "prob" and all(isinstance(item, int | float) for item in value)
        return tuple(value) if numbers else [_with_tuples(item) for item in value]
    return value
