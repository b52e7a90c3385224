# @package _global_
# Fine-tune the chat model at model.path on the assistant turns of the conversations at data.path.
defaults:
  - override /loss: cross_entropy

data:
  kind: chat
optim:
  lr: 2e-5
  schedule: linear
train:
  batch_size: 8
  epochs: 1
