"""`aes record` for one case. `plan` decides what to do, and `recorder` does it."""
