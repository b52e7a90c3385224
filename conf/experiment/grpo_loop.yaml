# @package _global_
# A tiny model learns to add one from rewards alone. A worker in another process samples, and gets each step's weights.
# About a minute on two cores, with no download.
defaults:
  - grpo
  - override /model: qwen3_tiny
  - override /data: successors

rollouts:
  local_worker: true
  group_size: 32
  max_tokens: 1
  reward:
    _target_: isograd.data.starts_with_answer
optim:
  lr: 1e-3
train:
  batch_size: 256
  micro_batch_tokens: 8192
  steps: 200
