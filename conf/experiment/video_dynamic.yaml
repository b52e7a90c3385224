# @package _global_
# A tiny Qwen3-VL learns to name the colour in videos of 100 to 1,600 tokens, each on as many ranks as it needs.
# About a minute on two cores, with no download.
defaults:
  - sft
  - override /model: qwen3_vl_tiny
  - override /data: drifting_squares

cluster:
  nproc: 4
parallelism:
  max_cp: 4
  max_tokens_per_rank: 512
optim:
  lr: 3e-3
  warmup_steps: 5
train:
  batch_size: 12
  epochs: 8
