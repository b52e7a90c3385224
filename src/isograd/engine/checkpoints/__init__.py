"""Saving a run, and taking it up again in any layout. `store` imports no torch, so that launchers can ask it."""
