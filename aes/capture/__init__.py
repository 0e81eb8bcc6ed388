"""Getting a request onto a tape. Start with `patches`, which lists what is captured, and then read `http`."""
