"""Running cases. Start with `session`; it runs a `case`, whose trials are in `trial/`, or records it (`record/`)."""
