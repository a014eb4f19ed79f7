"""Reads the status of an order, in words such as `refunded` or in a flag such as `is_return`."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.logs.reading.columns import loose
from evenhand.logs.reading.values import as_text, matches

# What a status says, once all but its letters are removed. The first match decides.
_MEANINGS = {
    "kept": r"partial|^no[tn]?(return|refund|cancel)|(return|refund|cancel).*(reject|denied|rever)",
    "undone": (
        r"cancel|refund(?!able)|return(?!ing)|void|chargeback|reversed"
        r"|storn|an+ul|erstatt|retour|rembours|reembols|rimbors|devuel|devol"
    ),
    "failed": (
        r"fail|declin|reject|denied|expired|abandon|fraud$|trash|deleted|draft|unavailable"
        r"|^(un|in|not)(paid|success|complet|approv|authori)"
    ),
    "bought": (
        r"complet|paid|process|pending|hold|ship|deliver|dispatch|fulfil|success|succeed|confirm"
        r"|approv|authori[sz]ed|accept|invoiced|await|captur|settle|^(new|open|closed|created|sent)$"
    ),
}
# Besides the usual names, a column with one of these holds statuses if its cells show it.
VAGUE_NAMES = (
    r"(order|item|line|lineitem|transaction|purchase|sale|booking|invoice|post|return|bestell)?"
    r"(status|state|statut|stato|estado)(name|label)?"
)
FLAG_NAMES = r"(is|was)?(return|refund|dislike|cancell?)(d|ed)?|(cancell?|refund)ed(at|on)"
NO = r"(?i)^(false|f|no|n|null|none|nan|nat|\\n|[0.:\- ]+)$"
FLAG_CELLS = rf"{NO}|^(true|t|yes|y|1|\d+[-/.]\d+[-/.]\d.*)$"


def says(text: pa.Array, *meanings: str) -> pa.Array:
    """Marks the statuses that have one of these meanings, or without any, a known one."""

    def meaning(status: str) -> str | None:
        letters = re.sub(r"[\W\d_]", "", loose(status))
        return next((key for key, words in _MEANINGS.items() if re.search(words, letters)), None)

    distinct = text.dictionary_encode()
    found = [meaning(x) in (meanings or _MEANINGS) for x in distinct.dictionary.to_pylist()]
    return pa.array(found, pa.bool_()).take(distinct.indices).fill_null(False)


def is_flag(name: str) -> bool:
    return bool(re.fullmatch(FLAG_NAMES, loose(name)))


def outcomes(columns: dict[str, pa.Array], orders: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Marks the rows of orders that were undone, such as refunds, and of those that failed."""
    undone = failed = pa.repeat(False, len(orders))
    texts = {name: as_text(cells) for name, cells in columns.items()}
    for name, text in _on_every_line(texts, orders).items():
        if is_flag(name):
            undone = pc.or_(undone, pc.and_not(text.is_valid(), matches(text, NO)))
        else:
            undone = pc.or_(undone, says(text, "undone"))
            failed = pc.or_(failed, says(text, "failed"))
    return undone, failed


def _on_every_line(texts: dict[str, pa.Array], orders: pa.Array) -> dict[str, pa.Array]:
    """Copies statuses that only each order's first line has, as in Shopify, to its other lines."""
    # A flag is empty on most rows anyway, so it cannot show that a file is of that kind.
    if all(map(is_flag, texts)):
        return texts
    continues = np.append(False, np.asarray(pc.equal(orders[1:], orders[:-1]).fill_null(False)))
    if any(text.filter(continues).null_count < continues.sum() for text in texts.values()):
        return texts
    first_lines = np.maximum.accumulate(np.where(continues, 0, np.arange(len(orders))))
    return {name: text.take(first_lines) for name, text in texts.items()}
