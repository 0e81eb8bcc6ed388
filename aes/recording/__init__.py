"""The recording file, and matching a request against it. Start with `take`, then read `file` and `match`."""
