"""One attempt at a case. Start with `attempt`, which holds a `conversation` and concludes what it came to."""
