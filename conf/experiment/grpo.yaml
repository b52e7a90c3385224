# @package _global_
# Train the chat model at model.path on the rewarded rollouts at data.path. loss=gspo and loss=importance work too.
defaults:
  - override /loss: grpo

data:
  kind: chat
optim:
  lr: 1e-6
  schedule: constant
train:
  batch_size: 8
  epochs: 1
