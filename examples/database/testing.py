"""A new database for each trial, and a judge that reads it."""

import contextlib
import sqlite3

import aes
from aes.judge import Verdict


def shop(context):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, status TEXT, changed TEXT)")
        database.executemany("INSERT INTO orders (id, status) VALUES (?, ?)", context["orders"])
        yield database


@aes.register_judge
class Rows:
    name = "rows"

    def evaluate(self, response, expect, shop):
        wanted = expect.metadata["rows"]
        found = [list(row) for row in shop.execute(expect.metadata["query"])]
        return Verdict(found == wanted, reason=f"expected the rows {wanted}, found {found}")
