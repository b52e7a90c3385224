# Plain SGD, unless optim.momentum or optim.weight_decay is set.
_target_: torch.optim.SGD
