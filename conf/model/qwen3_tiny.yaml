# A chat model with random weights, small enough for a laptop's CPU.
overrides:
  model_type: qwen3
  vocab_size: 263
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 16
  tie_word_embeddings: true
