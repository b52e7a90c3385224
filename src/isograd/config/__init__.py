"""The typed schema and its checks. Nothing here imports torch."""
