"""Comparison, statistics and the gate, as pure functions."""
