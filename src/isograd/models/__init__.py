"""Building, loading and exporting transformers models."""
