"""What the fork server imports once, for every rank of every test."""

import gc

import peft  # noqa: F401
import sklearn.datasets  # noqa: F401

from tests.samples import compose

compose()  # loads Hydra's plugins
gc.freeze()  # or each rank's collector would copy all their pages
