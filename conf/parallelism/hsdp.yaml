# Split within groups of shard_size ranks (by default a node), and replicated across the groups.
strategy: hsdp
