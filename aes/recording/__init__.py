"""The recording file, and matching a request against it.

Start with `take`, which says what a recording holds. `file` reads and writes it, with `repeats` keeping each message
once, and `conflicts` finding what a merge did to it. `lookup` finds a request among a take's exchanges: `match`
compares those that are not identical, and `drift` explains a miss. `prompt_cache` finds what a provider's cache could
serve of a take's calls.
"""
