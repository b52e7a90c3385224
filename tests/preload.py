"""What the fork server imports once, for every rank of every test."""

import peft  # noqa: F401
import sklearn.datasets  # noqa: F401
from transformers import CLIPImageProcessor, CLIPProcessor  # noqa: F401

import isograd.engine.training
import isograd.engine.verification  # noqa: F401
