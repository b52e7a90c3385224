"""Users' files, each format read as the same `Entry` rows."""
