# scikit-learn's 1,797 handwritten digits, 8 x 8.
_target_: isograd.data.read_digits
workers: 0  # they are in memory, and tiny
