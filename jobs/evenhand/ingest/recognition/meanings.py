"""What a log's cells mean: its event types, its orders' statuses, and ids that stand for nobody."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InputError, shortened
from evenhand.ingest.readers.column_names import is_quantity, names_in_sql, normalised_name
from evenhand.ingest.readers.values import PLACEHOLDERS, matches, null_unless, without_placeholders
from evenhand.ingest.recognition.questions import Question, as_yaml, without_personal_data
from evenhand.ingest.settings import NONE, EventRoles, SourceSettings

# Event types

MAX_EVENT_TYPES = 500
_NOUN = r"(product|item|article|video|song|track|content|recommendation|page)"
_CART, _LIST = r"(cart|basket|bag)", r"(wishlist|watchlist|playlist|list|favou?rites)"
# What a type's name means, once it is normalised and without a `_NOUN`. The first match decides.
_TYPE_MEANINGS = {
    "dislike": (
        r"(order)?(dislike|unlike|thumbs?down|downvote|notinterested|hide|hidden|skip"
        rf"|skipp|return|refund|cancell?(ation)?|(remove|delete)d?((from)?{_CART})?|{_CART}remove)"
        r"((ed)?order)?"
    ),
    "shown": (
        r"(list|promotion)?(impression|impress|shown|display|exposure|expose|inview|serve)"
        r"|view(ed)?(list|promotion|searchresults)|(list|promotion)(view|filter)"
        # People also clear a list of what they have bought, which a dislike would take back.
        rf"|(remove|delete)d?(from)?{_LIST}|{_LIST}remove|unfavou?rite"
    ),
    "purchase": (
        r"(ecommerce|inapp|complete|completed|place|placed)?(purchase|buy|bought|order|transaction"
        r"|sale|sold|paid|booking|book|rent|rental|conversion)(complete|place)?|checkoutcomplete"
    ),
    "consumption": r"play|playback|watch|listen|stream|download|install|checkin|apply|enroll?",
    "checkout": (
        rf"(add(ed)?(to)?)?{_CART}(add)?|add|add(payment|shipping)info|orderupdate"
        r"|(begin|start|started|initiate)?checkout(start|progress|stepview|stepcomplete)?"
    ),
    "browsing": (
        r"(detail|promotion)?(view|click|select|tap|open|read|visit|browse)(details?|promotion)?"
        rf"|pv|details?|(add(ed)?(to)?|view(ed)?)?({_CART}|{_LIST})(add|view)?|like|love|fav"
        r"|favou?rite|collect|save|bookmark|follow|share|comment|rate|rating|review|thumbs?up"
        r"|upvote"
    ),
}
# The first of these meanings that a log has is its goal, and the others are interests.
_STRONGEST_FIRST = ("purchase", "consumption", "checkout", "browsing")
# A goal that first occurs fewer days than this into the log is never a change of goal.
_DAYS_BEFORE_A_GOAL_IS_NEW = 2


def event_type_meaning(event_type: str) -> str | None:
    """Returns a key of `_TYPE_MEANINGS`, or None for a name that says nothing certain."""
    # An "s" after the noun is its plural in `items_viewed`, and the verb's own in `item_sold`.
    for noun in (f"{_NOUN}s?", _NOUN):
        name = re.sub(noun, "", normalised_name(event_type))
        for meaning, verbs in _TYPE_MEANINGS.items():
            if re.fullmatch(rf"({verbs})(e?d|s)?", name):
                return meaning
    return None


def event_roles(
    source: SourceSettings, first_days: Mapping[str, int], last_day: int | None = None
) -> EventRoles | Question | None:
    """Completes `source.events`, so that each type is a goal, an interest, shown or a dislike.

    Args:
        source: The log's settings, with its columns.
        first_days: The day on which each type, in lower case, first occurs.
        last_day: The last day that a run reads. With it, the user is asked before the goal changes
            from that of earlier nights, as when a log of views gets its first purchase.

    Returns:
        The roles, or a question that suggests them. None for a log without types, in which every
        event is a goal.
    """
    columns = source.columns
    # A rating can serve as the type, only to give each rating a weight.
    if columns.type in (None, NONE) or (columns.type == columns.value and not source.events):
        return None
    if len(first_days) > MAX_EVENT_TYPES:
        raise InputError(
            f"Column {columns.type} has more than the limit of {MAX_EVENT_TYPES} event "
            "types. Set source.columns.type to another column, or to none."
        )
    declared = source.events or EventRoles()
    roles = {role: list(names) for role, names in declared}
    # The undeclared types that are, or may be, a liking, each with its meaning.
    positive: dict[str, str | None] = {}
    for name in sorted(first_days.keys() - declared.by_type()):
        meaning = event_type_meaning(name)
        if meaning in ("shown", "dislike"):
            roles[meaning].append(name)
        else:
            positive[name] = meaning
    present = {*positive.values(), *map(event_type_meaning, declared.goal)}
    strongest = next((meaning for meaning in _STRONGEST_FIRST if meaning in present), None)
    # A log's only type can be nothing but its goal, whatever it is called.
    is_alone = len(positive) == 1 and not (declared.goal or declared.interest)
    unknown = [] if is_alone else [name for name, meaning in positive.items() if not meaning]
    goals = [name for name in positive if positive[name] == strongest and name not in unknown]
    if declared.goal and strongest == "browsing":
        goals = []
    roles["goal"] += goals
    roles["interest"] += [name for name in positive if name not in goals]

    if unknown:
        problem = f"has types whose meaning is unknown: {as_yaml(without_personal_data(unknown))}"
    elif goals and declared.goal:
        problem = f"has {as_yaml(goals)}, which could be a further goal"
    elif (
        goals
        and last_day is not None
        and _goal_appeared_late(goals, list(positive), first_days, last_day)
    ):
        problem = f"has begun to hold {as_yaml(goals)}, a new goal for lists"
    elif first_days and not roles["goal"]:
        problem = "has no type that lists could aim at"
    else:
        return EventRoles.model_validate(roles)
    return Question(
        "events",
        f"Column {columns.type} {problem}. Each type belongs under goal, interest, shown or "
        "dislike, so check this suggestion.",
        [{role: without_personal_data(names) for role, names in roles.items() if names}],
    )


def _goal_appeared_late(
    goals: list[str], positive: list[str], first_days: Mapping[str, int], last_day: int
) -> bool:
    """Whether the log had none of these goals for most of its days."""
    start, first_goal = (min(first_days[name] for name in names) for names in (positive, goals))
    return first_goal - start >= max(_DAYS_BEFORE_A_GOAL_IS_NEW, last_day - first_goal + 1)


# Order statuses, in words such as `refunded` or in a flag such as `is_return`

_UNDOING, _REFUSED = r"(return|refund|cancel(l?ation)?)", r"(reject|denied|fail|declin)"
_BOUGHT = (
    r"complet|paid|process|pending|hold|ship|deliver|dispatch|fulfil|success|succeed|confirm"
    r"|approv|authori[sz]ed|accept|invoiced|await|captur|settle|^(new|open|closed|created|sent)$"
)
# What a status means, once all but its letters are removed. The first match decides. `kept` is a
# purchase whose wording would match a later pattern, such as "partially refunded". The key None
# stands for no meaning, so that the user is asked.
_STATUS_MEANINGS = {
    "kept": (
        r"partial(?!.*(fail|declin))|^(no[tn]?|un)(return|refund|cancel)"
        # The undoing itself came to nothing, unlike in "cancelled: payment failed".
        rf"|{_UNDOING}(request)?(was|is|hasbeen)?{_REFUSED}|^{_REFUSED}(ed)?{_UNDOING}$"
        rf"|{_UNDOING}.*rever"
        # Shopify and Amazon call an order so until it is sent.
        r"|^un(fulfil|ship)"
    ),
    "undone": (
        r"cancel|refund(?!able)|return(?!ing)|void|chargeback|reversed"
        r"|storn|an+ul|erstatt|retour|rembours|reembols|rimbors|devuel|devol"
    ),
    "failed": (
        r"fail|declin|reject|denied|expired|abandon|fraud$|trash|deleted|draft|unavailable"
        r"|^(un|in|not)(paid|success|complet|approv|authori)"
    ),
    # "Not delivered" may mean not yet or never.
    None: rf"not(?!ific|ified|ice|e)|never|(un|dis|non?)({_BOUGHT})",
    "bought": _BOUGHT,
}
FLAG_NAMES = r"(is|was)?(return|refund|dislike|cancell?)(d|ed)?|(cancell?|refund)ed(at|on)"
_UNSET_FLAG = r"(?i)^(false|f|no|n|null|none|nan|nat|\\n|[0.:\- ]+)$"
# A flag's cells are a no, a yes, or the date on which the order was undone.
FLAG_CELLS = rf"{_UNSET_FLAG}|^(true|t|yes|y|1|\d+[-/.]\d+[-/.]\d.*)$"


def is_flag(column: str) -> bool:
    return bool(re.fullmatch(FLAG_NAMES, normalised_name(column)))


def has_status_meaning(statuses: pa.Array, *meanings: str) -> pa.Array:
    """Marks the statuses that have one of these meanings. Without any, marks all that are known."""

    def meaning(status: str) -> str | None:
        letters = re.sub(r"[\W\d_]", "", normalised_name(status))
        fitting = (key for key, words in _STATUS_MEANINGS.items() if re.search(words, letters))
        return next(fitting, None)

    distinct, wanted = statuses.dictionary_encode(), meanings or [*filter(None, _STATUS_MEANINGS)]
    marks = [meaning(status) in wanted for status in distinct.dictionary.to_pylist()]
    return pa.array(marks, pa.bool_()).take(distinct.indices).fill_null(False)


def undone_and_failed(statuses: dict[str, pa.Array], rows: int) -> tuple[pa.Array, pa.Array]:
    """Marks the rows of orders that were undone, such as refunds, and of those that failed.

    `statuses` has the text of each status column, by its name, for a block of so many `rows`.
    """
    undone = failed = pa.repeat(False, rows)
    for column, text in statuses.items():
        if is_flag(column):
            undone = pc.or_(undone, pc.and_not(text.is_valid(), matches(text, _UNSET_FLAG)))
        else:
            undone = pc.or_(undone, has_status_meaning(text, "undone"))
            failed = pc.or_(failed, has_status_meaning(text, "failed"))
    return undone, failed


def unknown_statuses(statuses: dict[str, pa.Array], rows: int, source: SourceSettings) -> pa.Array:
    """Returns each row's status if its meaning is unknown and no condition of `source` reads it."""
    unknown = pa.nulls(rows, pa.string())
    in_conditions = names_in_sql(f"{source.filter} {source.dislikes}")
    for column, text in statuses.items():
        if not is_flag(column) and normalised_name(column) not in in_conditions:
            unknown = pc.coalesce(unknown, null_unless(pc.invert(has_status_meaning(text)), text))
    return without_placeholders(unknown)


def question_about_statuses(unknown: Sequence[str], columns: Sequence[str]) -> Question:
    """Asks whether orders with these unknown statuses are purchases."""
    return Question(
        "columns.status",
        f"Orders whose status is {shortened(', '.join(without_personal_data(unknown)), 60)} would "
        "count as purchases. Leave out those that are no purchases with source.filter, or accept "
        "them all.",
        [tuple(columns), NONE],
    )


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
        """Returns the statuses of the next block, whose rows belong to `orders`, on every line."""
        # A flag is empty on most rows anyway, so it cannot show that a file is of that kind.
        if self.have_own_statuses or all(map(is_flag, statuses)):
            self.have_own_statuses = True
            return statuses
        size, texts = len(orders), statuses
        if self._last_order is not None:
            orders = pa.concat_arrays([self._last_order, orders])
            texts = {
                column: pa.concat_arrays([self._last_statuses[column], text])
                for column, text in statuses.items()
            }
        continues = np.append(False, np.asarray(pc.equal(orders[1:], orders[:-1]).fill_null(False)))
        if any(text.filter(continues).null_count < continues.sum() for text in texts.values()):
            self.have_own_statuses = True
            return statuses
        first_lines = np.maximum.accumulate(np.where(continues, 0, np.arange(len(orders))))
        filled = {column: text.take(first_lines[-size:]) for column, text in texts.items()}
        self._last_order = orders[-1:]
        self._last_statuses = {column: text[-1:] for column, text in filled.items()}
        return filled


# Placeholder ids and zeros, which become the SQL of `source.filter` and `source.dislikes`

# These are placeholders among ids that are codes. Among names they could be somebody's own.
_PLACEHOLDER_WORDS = (
    r"(?i:anon(ymous)?|guest|walk.?in( customer)?|unknown|missing|nil|[-?.*_]+|-(1|9+)(\.0)?)"
)
_PLACEHOLDER_NUMBERS = r"0+(\.0)?|9{5,}(\.0)?"
POSSIBLE_PLACEHOLDER = f"^({PLACEHOLDERS}|{_PLACEHOLDER_WORDS}|{_PLACEHOLDER_NUMBERS})$"


@dataclass(frozen=True)
class Condition:
    """A proposed SQL condition, with the evidence for it."""

    sql: str
    # Marks the rows of the sample that a filter removes, or that are dislikes.
    rows: pd.Series
    # What those rows have in common, such as "have no user".
    description: str
    # `init` writes a doubtful condition down for the user to see, and a run asks about it.
    is_doubtful: bool = False

    def __str__(self) -> str:
        return f"{self.rows.sum():,} of {len(self.rows):,} rows {self.description}"


def filter_conditions(sample: pd.DataFrame, columns: Mapping[str, str]) -> Iterator[Condition]:
    """Yields filters for rows that would pass for events: placeholder ids and quantities of 0.

    `sample` has the columns `user`, `item` and `value`. `columns` has the log's name for each role.
    """
    for role in (role for role in ("user", "item") if role in columns):
        for placeholder, is_doubtful in _placeholder_ids(sample[role]):
            literal = re.sub(r"['\\]", r"\\\g<0>", placeholder)
            # Without `coalesce`, comparing a guest's missing id would drop the row.
            sql = f"coalesce({sql_name(columns[role])}, '') != '{literal}'"
            rows = sample[role] == placeholder
            yield Condition(sql, rows, f"have the {role} {placeholder}", is_doubtful)
    if is_quantity(columns.get("value")) and "type" not in columns and (sample["value"] == 0).any():
        sql = f"coalesce({sql_name(columns['value'])}, 1) != 0"
        yield Condition(sql, sample["value"] == 0, "have a quantity of 0")


def dislike_condition(sample: pd.DataFrame, columns: Mapping[str, str]) -> Condition | None:
    """Takes the zeros of a value that is only ever 0 or 1, such as `clicked`, for dislikes."""
    name, values = columns.get("value"), sample["value"]
    if not name or is_quantity(name) or "type" in columns or set(values.dropna()) != {0, 1}:
        return None
    return Condition(f"{sql_name(name)} <= 0", values == 0, "have a 0 where the others have a 1")


def _placeholder_ids(ids: pd.Series) -> Iterator[tuple[str, bool]]:
    """Yields the ids that stand for a missing id, each with whether that is doubtful."""
    counts = ids.value_counts().loc[lambda counts: counts > 0]
    distinct = pa.array(counts.index.tolist(), pa.string())
    are_codes = matches(distinct, r"\p{Nd}").true_count > len(counts) / 2
    suspects = sorted(distinct.filter(matches(distinct, POSSIBLE_PLACEHOLDER)).to_pylist())
    for id_ in suspects:
        if re.fullmatch(PLACEHOLDERS, id_) or (are_codes and re.fullmatch(_PLACEHOLDER_WORDS, id_)):
            yield id_, False
        # Ids are often numbered by popularity, so 0 must be far ahead of the next.
        elif len(counts) > 10 and counts[id_] > 5 * counts.drop(suspects).max():
            yield id_, True


def sql_name(name: str) -> str:
    """Returns a column's name as SQL, in backticks only if it needs them."""
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f"`{name.replace('`', '``')}`"
