"""Getting a request onto a tape. Start with `hooks`, which lists what is captured, and then read `http`."""
