# Weights, gradients and optimiser state are split over all ranks.
strategy: fsdp
