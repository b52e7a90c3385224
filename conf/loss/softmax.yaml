# CLIP's loss: both directions, with the model's own learned scale.
symmetric: true
scale: null
