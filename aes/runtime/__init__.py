"""Files, imports, threads and processes: what any program needs, with errors in aes's words."""
