"""The checks that a model decides. Start with `asking`, which they all go through."""
