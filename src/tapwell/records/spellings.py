"""Text that looks like dates or numbers, in a spelling that only the user can say how to read."""

import pyarrow as pa
import pyarrow.compute as pc

_LOOKS = {
    "dates": (
        r"(\d{1,4}[-./ ](\d\d?|[A-Za-z]{3,9})[-./ ]\d{2}(\d\d)?|[A-Za-z]{3,9} \d\d?, \d{4})([ T]\d\d?:.*)?",
        "time",
    ),
    "numbers": (r"-?\d{1,3}([., ']\d{3})+([.,]\d+)?|-?[1-9]\d*([.,]\d+)?|-?0([.,]\d+)?", "number"),
}


def note_on_spelling(name: str, texts: pa.Array) -> str | None:
    filled = texts.filter(pc.not_equal(texts, ""))
    for what, (pattern, type_) in _LOOKS.items():
        if pc.all(pc.match_substring_regex(filled, f"^(?:{pattern})$")).as_py():
            # Plain numbers and ISO dates are text only for the sake of some later value.
            odd = filled.filter(pc.invert(pc.match_substring_regex(filled, r"^(-?\d+(\.\d+)?|\d{4}-\d\d-\d\d.*)$")))
            if len(odd):
                mend = f"It stays text until `columns` gives it `type: {type_}` and a `format`."
                return f"`{name}` looks like {what}, such as {odd[0].as_py()}. {mend}"
    return None
