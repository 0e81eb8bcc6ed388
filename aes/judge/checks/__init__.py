"""The checks that code or a person decides. `judge.registry` gives each its key in `expect`."""
