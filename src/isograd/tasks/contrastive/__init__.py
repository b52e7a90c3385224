"""Image-text training with a softmax contrastive loss."""
