# Eight prompts, from 0+1 to 7+1, each with its answer.
_target_: isograd.data.read_successors
kind: chat
workers: 0
