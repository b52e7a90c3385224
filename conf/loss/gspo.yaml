# The clipped ratio of each sequence: the geometric mean of its tokens'.
kind: gspo
average: sequence
