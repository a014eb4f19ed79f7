"""Reads the status of an order, in words such as `refunded` or in a flag such as `is_return`."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.logs.reading.columns import loose
from evenhand.logs.reading.values import as_text, matches

# These match a status without the characters that are no letters.
UNDONE = r"^(wc|order|fully)?(cancel|refund|returned|return$|void|chargeback|reversed)"
UNPAID = (
    r"^(wc|order|payment|checkout|auto)?(fail(ed|ure)?|declined|rejected|denied|expired|abandoned"
    r"|fraud|trash|deleted|draft|unpaid|unavailable)$"
)
BOUGHT = (
    r"complete|paid|partial|process|pending|hold|ship|deliver|dispatch|fulfil|success|succeed|sent"
    r"|confirm|approv|authori[sz]ed|accept|invoiced|await|captur|settle|^(new|open|closed|created)$"
)
FLAG_NAMES = r"(is|was)?(return|refund|dislike|cancell?)(d|ed)?|(cancell?|refund)ed(at|on)"
NO = r"(?i)^(false|f|no|n|null|none|nan|nat|\\n|[0.:\- ]+)$"
FLAG_CELLS = rf"{NO}|^(true|t|yes|y|1|\d+[-/.]\d+[-/.]\d.*)$"


def says(text: pa.Array, pattern: str) -> pa.Array:
    """Marks the statuses that match the pattern."""
    distinct = text.dictionary_encode()
    folded = pc.utf8_lower(pc.utf8_normalize(distinct.dictionary, "NFKC"))
    letters = pc.replace_substring_regex(folded, r"\PL", "")
    return matches(letters, pattern).take(distinct.indices).fill_null(False)


def outcomes(columns: dict[str, pa.Array], orders: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Marks the rows of orders that were undone, such as refunds, and of those that failed."""
    undone = failed = pa.repeat(False, len(orders))
    for name, cells in columns.items():
        text = _on_every_line(as_text(cells), orders)
        if re.fullmatch(FLAG_NAMES, loose(name)):
            undone = pc.or_(undone, pc.and_not(text.is_valid(), matches(text, NO)))
        else:
            undone, failed = pc.or_(undone, says(text, UNDONE)), pc.or_(failed, says(text, UNPAID))
    return undone, failed


def _on_every_line(text: pa.Array, orders: pa.Array) -> pa.Array:
    """Copies a status that only each order's first line has, as in Shopify, to its other lines."""
    continues = np.append(False, np.asarray(pc.equal(orders[1:], orders[:-1]).fill_null(False)))
    if text.filter(continues).null_count < continues.sum():
        return text
    return text.take(np.maximum.accumulate(np.where(continues, 0, np.arange(len(text)))))
