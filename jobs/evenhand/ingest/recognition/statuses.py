"""Reads the status of an order, in words such as `refunded` or in a flag such as `is_return`."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import shortened
from evenhand.ingest.readers.column_names import names_in_sql, normalised_name
from evenhand.ingest.readers.values import matches, null_unless, without_placeholders
from evenhand.ingest.recognition.questions import Question, quotable
from evenhand.ingest.settings import NONE, SourceSettings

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
        letters = re.sub(r"[\W\d_]", "", normalised_name(status))
        return next((key for key, words in _MEANINGS.items() if re.search(words, letters)), None)

    distinct = text.dictionary_encode()
    found = [meaning(x) in (meanings or _MEANINGS) for x in distinct.dictionary.to_pylist()]
    return pa.array(found, pa.bool_()).take(distinct.indices).fill_null(False)


def is_flag(name: str) -> bool:
    return bool(re.fullmatch(FLAG_NAMES, normalised_name(name)))


def undone_and_failed(statuses: dict[str, pa.Array], rows: int) -> tuple[pa.Array, pa.Array]:
    """Marks the rows of orders that were undone, such as refunds, and of those that failed."""
    undone = failed = pa.repeat(False, rows)
    for name, text in statuses.items():
        if is_flag(name):
            undone = pc.or_(undone, pc.and_not(text.is_valid(), matches(text, NO)))
        else:
            undone = pc.or_(undone, says(text, "undone"))
            failed = pc.or_(failed, says(text, "failed"))
    return undone, failed


def unknown_statuses(statuses: dict[str, pa.Array], rows: int, source: SourceSettings) -> pa.Array:
    """Each row's status, if its meaning is unknown and no condition of `source` reads it."""
    unknown, decided = (
        pa.nulls(rows, pa.string()),
        names_in_sql(f"{source.filter} {source.dislikes}"),
    )
    for name, text in statuses.items():
        if not is_flag(name) and normalised_name(name) not in decided:
            unknown = pc.coalesce(unknown, null_unless(pc.invert(says(text)), text))
    return without_placeholders(unknown)


def question_about(unknown: Sequence[str], columns: Sequence[str]) -> Question:
    """Asks whether orders with these unknown statuses are purchases."""
    listed = shortened(", ".join(quotable(unknown)), 60)
    doubt = (
        f"Orders whose status is {listed} would count as purchases. "
        "Leave out those that are no purchases with source.filter, or accept them all."
    )
    return Question("columns.status", doubt, [tuple(columns), NONE])


class OrderLines:
    """Copies statuses that only each order's first line has, as in Shopify, to its other lines.

    One instance reads a file's blocks in order, since an order's lines can span two blocks.
    """

    def __init__(self) -> None:
        # Whether a later line of some order had a status, so that nothing is to be copied.
        self.have_own_statuses = False
        self._last_order: pa.Array | None = None
        self._last_statuses: dict[str, pa.Array] = {}

    def filled(self, statuses: dict[str, pa.Array], orders: pa.Array) -> dict[str, pa.Array]:
        """The statuses of the next block, whose rows belong to `orders`."""
        # A flag is empty on most rows anyway, so it cannot show that a file is of that kind.
        if self.have_own_statuses or all(map(is_flag, statuses)):
            self.have_own_statuses = True
            return statuses
        size, texts = len(orders), statuses
        if self._last_order is not None:
            orders = pa.concat_arrays([self._last_order, orders])
            texts = {x: pa.concat_arrays([self._last_statuses[x], statuses[x]]) for x in statuses}
        continues = np.append(False, np.asarray(pc.equal(orders[1:], orders[:-1]).fill_null(False)))
        if any(text.filter(continues).null_count < continues.sum() for text in texts.values()):
            self.have_own_statuses = True
            return statuses
        first_lines = np.maximum.accumulate(np.where(continues, 0, np.arange(len(orders))))
        filled = {name: text.take(first_lines[-size:]) for name, text in texts.items()}
        self._last_order = orders[-1:]
        self._last_statuses = {name: text[-1:] for name, text in filled.items()}
        return filled
