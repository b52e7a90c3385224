# Your own files, at data.path: tables, shards, folders or datasets.
_target_: isograd.data.read_files
