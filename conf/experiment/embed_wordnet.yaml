# @package _global_
# all-MiniLM-L6-v2 learns to find a word from its definition. About twelve minutes on two cores, after a 90 MB download.
defaults:
  - embed
  - override /data: wordnet

model:
  path: sentence-transformers/all-MiniLM-L6-v2
optim:
  lr: 1e-4
  warmup_steps: 8
train:
  batch_size: 256
  steps: 80
