"""Who and where this process is; starting ranks, and ending them."""
