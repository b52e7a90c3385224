# Small enough to train on a laptop's CPU.
arch:
  embed_dim: 64
  image_size: 32
  patch_size: 8
  vocab_size: 4096
  context_length: 32
  vision: {width: 64, layers: 2, heads: 4, mlp_width: 128}
  text: {width: 64, layers: 1, heads: 2, mlp_width: 128}
