"""Running cases in other processes. `spread` hands out batches, and a `process` opens its own session for them."""
