# A CSV of image paths and captions, at data.path.
_target_: isograd.data.read_files
