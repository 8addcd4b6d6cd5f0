"""Checks a loaded table against api.py: every id once, and for a sample of rows every field.

verify.py DATABASE URL ROWS True|False
"""

import json
import random
import sys
from datetime import datetime
from urllib.request import urlopen

import duckdb

SAMPLED_ROWS = 200


def flattened(record: dict, prefix: str = "") -> dict:
    flat = {}
    for key, value in record.items():
        flat |= flattened(value, f"{prefix}{key}__") if isinstance(value, dict) else {prefix + key: value}
    return flat


def as_sent(value: object, like: object) -> object:
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%dT%H:%M:%SZ")
    return json.loads(value) if isinstance(like, list) else value


database, url, rows, every_field = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4] == "True"
connection = duckdb.connect(database, read_only=True)
connection.execute("SET TimeZone = 'UTC'")
found = connection.execute("SELECT count(*), count(DISTINCT id), min(id), max(id) FROM api.items").fetchall()[0]
if found != (rows, rows, 1, rows):
    sys.exit(f"{database}: rows, ids, first and last id are {found}, and should be {(rows, rows, 1, rows)}.")

if every_field:
    ids = random.sample(range(1, rows + 1), min(rows, SAMPLED_ROWS))
    shape = url.split("/")[-2]
    for row in connection.sql(f"FROM api.items WHERE id IN {ids}").to_arrow_table().to_pylist():
        with urlopen(f"{url.rsplit('/', 3)[0]}/0/{shape}/detail?id={row['id']}") as response:
            sent = {name: value for name, value in flattened(json.load(response)).items() if value is not None}
        stored = {name: as_sent(value, sent.get(name)) for name, value in row.items() if value is not None}
        if stored != sent:
            sys.exit(f"{database}: row {row['id']} is {stored}, and should be {sent}.")
