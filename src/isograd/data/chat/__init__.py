"""From conversations with rewards to tokens with labels."""

from isograd.data.chat.batching import encode_rollouts

__all__ = ["encode_rollouts"]
