"""Training runs: the plan, the runner and the run directory."""
