# @package _global_
# A small CLIP learns Fashion-MNIST to over 90% zero-shot accuracy. About ten minutes on two cores.
# The settings were chosen with data.args.validation=5000, which holds out part of the training set.
defaults:
  - override /model: clip_tiny
  - override /data: fashion_mnist

model:
  arch:
    image_size: 28
    patch_size: 7
    vision: {width: 96, layers: 4, heads: 6, mlp_width: 192}
data:
  min_crop_area: 1
  flip: true
parallelism:
  reshard_after_forward: false  # the model is tiny
optim:
  lr: 2e-3
  schedule: linear
  warmup_steps: 150
train:
  batch_size: 256
  epochs: 18
eval:
  every: 1000
