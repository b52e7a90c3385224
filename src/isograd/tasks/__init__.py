"""The gradient of one global batch, and evaluation."""
