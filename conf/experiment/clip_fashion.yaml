# @package _global_
# A small CLIP learns Fashion-MNIST to over 90% zero-shot accuracy. Under ten minutes on two cores.
# The settings were chosen with the last 5,000 training images held out, as data.args.validation=5000 does.
defaults:
  - override /model: clip_tiny
  - override /data: fashion_mnist
  - override /optim: muon

model:
  arch:
    image_size: 28
    patch_size: 4
    vision: {layers: 3}
data:
  min_crop_area: 1
parallelism:
  reshard_after_forward: false  # the model is tiny
optim:
  lr: 5e-3
  schedule: linear
  warmup_steps: 60
train:
  batch_size: 256
  epochs: 6
eval:
  every: 500
