# The shape of SigLIP's B/16. With `path`, that model's shape is used instead.
arch:
  family: siglip
  patch_size: 16
  vocab_size: 32000
  context_length: 64
  text: {width: 768, heads: 12, mlp_width: 3072}
