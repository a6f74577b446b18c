"""Training: the optimiser, its schedules, one step, and a whole run."""
