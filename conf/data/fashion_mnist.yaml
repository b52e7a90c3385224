# Fashion-MNIST, from Debian's dataset-fashion-mnist, or from a folder of its IDX files at data.path.
_target_: isograd.data.read_fashion_mnist
args:
  validation: 0  # evaluate on this many held-out training images instead of the test set
workers: 0  # they are in memory, and tiny
