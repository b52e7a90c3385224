# A model of text, images and video with random weights, small enough for a laptop's CPU.
overrides:
  model_type: qwen3_vl
  tie_word_embeddings: true
  text_config:
    vocab_size: 263
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 16
    max_position_embeddings: 8192
    rope_parameters: {rope_type: default, rope_theta: 10000.0, mrope_section: [4, 2, 2], mrope_interleaved: true}
  vision_config:
    depth: 2
    hidden_size: 32
    intermediate_size: 64
    num_heads: 2
    patch_size: 4
    out_hidden_size: 64
    num_position_embeddings: 64
    deepstack_visual_indexes: [0, 1]
