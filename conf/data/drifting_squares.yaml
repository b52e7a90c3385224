# Video files of 2 to 48 seconds, which are drawn once into data.cache_dir.
_target_: isograd.data.read_drifting_squares
kind: chat
workers: 0  # they are tiny
