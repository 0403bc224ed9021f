"""Checkpoints."""

save = load = load_rank_states = None
