# The clipped ratio of each token, times its turn's advantage.
kind: grpo
