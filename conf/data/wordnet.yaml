# WordNet's definitions and their words, from Debian's wordnet-base, or from a dict folder at data.path.
_target_: isograd.data.read_wordnet
kind: text
args:
  held_out: 2000
workers: 0  # they are in memory, and short
