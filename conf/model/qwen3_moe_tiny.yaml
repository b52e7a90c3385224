# The same with a mixture of experts, and the router's auxiliary loss.
defaults:
  - qwen3_tiny

overrides:
  model_type: qwen3_moe
  num_experts: 4
  num_experts_per_tok: 2
  moe_intermediate_size: 32
  output_router_logits: true
  router_aux_loss_coef: 0.01
  tie_word_embeddings: false
