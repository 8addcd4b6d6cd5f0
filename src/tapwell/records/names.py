"""Column names: snake_case, with `__` between levels, in any script."""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import count

Keys = tuple[str, ...]

MAX_NAME_BYTES = 63  # PostgreSQL's limit, kept everywhere so that a query works on any destination.
# Tapwell's own columns. No field is ever given one of these names.
PLACEHOLDER = "_empty"
RESERVED = frozenset({PLACEHOLDER, "_period", "_deleted_at", "_synced_at"})


def name_columns(fields: Iterable[Keys], taken: Collection[str]) -> dict[Keys, str]:
    """A name for each field that no other has. A field already spelled as its name has the first claim."""
    used = {*taken, *RESERVED}
    wishes = {keys: "__".join(map(snake_case, keys)) or "value" for keys in fields}
    names = {}
    for keys in sorted(wishes, key=lambda keys: (wishes[keys] != "__".join(keys), len(keys), keys)):
        tries = (fit_name(wishes[keys] + (f"_{number}" if number > 1 else "")) for number in count(1))
        names[keys] = next(name for name in tries if name not in used)
        used.add(names[keys])
    return names


@lru_cache(maxsize=8192)
def snake_case(key: str) -> str:
    key = re.sub(r"^\+(?=\d)", "plus_", re.sub(r"^-(?=\d)", "minus_", unicodedata.normalize("NFC", key)))
    letters = []
    for index, letter in enumerate(key):
        before, after = key[index - 1 : index], key[index + 1 : index + 3]
        starts_word = before.islower() or before.isdigit() or (before.isupper() and _starts_lower_case_word(after))
        if letter.isupper() and starts_word:
            letters.append(" ")
        letters.append(letter if letter == "_" or unicodedata.category(letter)[0] in "LMN" else " ")
    return "_".join("".join(letters).lower().split()) or "unnamed"


def letters_of(key: str | int) -> str:
    """By this, `nextPageToken` and `next_page_token` are one name."""
    return re.sub("[^a-z]", "", str(key).lower())


def _starts_lower_case_word(after: str) -> bool:
    """True for the `Se` of `HTTPServer`, but not for the plural in `userIDs`."""
    return after[:1].islower() and (after[0] != "s" or after[1:].islower())


def fit_name(name: str) -> str:
    """A long name keeps its start and its end, which is the field's own key."""
    data = name.encode()
    if len(data) <= MAX_NAME_BYTES:
        return name
    head, tail = data[:27].decode(errors="ignore"), data[-28:].decode(errors="ignore")
    return f"{head}_{hashlib.sha256(data).hexdigest()[:6]}_{tail}"
