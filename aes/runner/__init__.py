"""Running cases: one trial, one case, and a whole run."""
