"""What is kept between runs: the SQLite history and the baseline file.

Start at `runs`, which finds the run or the baseline that a name on the command line means.

- The baseline file: `baseline` reads and writes it, and `saving` decides what may go into it.
- The history: `schema` opens it, `writer` and `rows` fill it, and `history`, `pool` and `trends` read it.
- Other sources of results: `reports` (JSON files and shards), `git` and `snapshot` (committed files).
- `rejudging` applies the gate to a run that has ended.
"""
