# Supervised: the cross-entropy of the trained tokens.
kind: cross_entropy
