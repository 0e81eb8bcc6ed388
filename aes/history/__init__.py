"""What is kept between runs: the SQLite history and the baseline file.

Start at `runs`, which finds the run or the baseline that a name on the command line means.

- The baseline file: `baseline` reads and writes it, and `saving` decides what may go into it.
- The history: `database` opens, reads and writes it, and `writer` fills it during a run. `pooling` adds up a case's
  recent live runs, and `trends` reads what `aes history` and the charts show.
- `snapshot` rebuilds results from committed files, and `redaction` redacts stored results by today's settings.
"""
