"""Puts each rank beside its accelerator: `launchers` say who we are, `planner` where, and `kernel` makes it so."""
