# @package _global_
# The quickstart: a tiny CLIP learns to name handwritten digits. Under a minute on two cores, with no download.
defaults:
  - override /model: clip_tiny
  - override /data: digits

model:
  arch: {image_size: 8, patch_size: 4}
data:
  min_crop_area: 0.8
optim:
  lr: 2e-3
  warmup_steps: 30
train:
  batch_size: 128
  epochs: 36
eval:
  every: 100
