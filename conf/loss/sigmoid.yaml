# SigLIP's loss, with a learned scale and bias.
kind: sigmoid
max_scale: null  # the released models' scale is over 100
