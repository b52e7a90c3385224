# The importance-weighted policy gradient, without the tokens whose ratio is out of bounds.
kind: importance
