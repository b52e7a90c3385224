run_dir: /tmp/run-v1
seed: 0
cluster:
  kind: local
  nproc: 2
  device: auto
  timeout_s: 1800.0
  rendezvous_timeout_s: 600.0
  start_method: null
  max_requeues: 100
  nodes: 1
  gpus_per_node: 0
  cpus_per_task: 1
  mem_gb: null
  time_min: null
  warning_s: 120
  partition: null
  account: null
  qos: null
  constraint: null
  setup: []
  sbatch: {}
  wait: true
  dry_run: false
parallelism:
  strategy: fsdp
  shard_size: null
  reshard_after_forward: true
model:
  path: null
  dropout: null
  dtype: float32
  loading: slices
  arch:
    embed_dim: 4
    image_size: 8
    patch_size: 4
    vocab_size: 520
    context_length: 32
    vision:
      width: 4
      layers: 1
      heads: 1
      mlp_width: 4
    text:
      width: 4
      layers: 1
      heads: 1
      mlp_width: 4
data:
  _target_: isograd.data.read_digits
  args: {}
  path: null
  eval_path: null
  columns:
    image: image
    text: text
  augment: true
  min_crop_area: 0.8
  flip: false
  shift: 0.0
  max_length: null
  shared: true
  workers: 0
loss:
  scale: null
  max_scale: 100.0
  symmetric: true
optim:
  _target_: torch.optim.AdamW
  args: {}
  lr: 0.02
  weight_decay: 0.1
  betas: null
  eps: null
  momentum: null
  clip_norm: 1.0
  schedule: cosine
  warmup_steps: 2
train:
  batch_size: 128
  micro_batch_size: null
  steps: 14
  epochs: 36
  precision: auto
  activation_checkpointing: false
  compile: false
  max_skipped_steps: 3
eval:
  every: 100
  objective: null
checkpoint:
  every: 1000
  keep: 2
  best: null
  best_is: auto
  background: true
  init_from: null
  allow_changes: []
