"""Gives each event type its role: a goal, an interest, something shown, or a dislike."""

import re
from collections.abc import Mapping

from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import normalised_name
from evenhand.ingest.recognition.questions import Question, as_yaml, quotable
from evenhand.ingest.settings import NONE, EventRoles, SourceSettings

MAX_EVENT_TYPES = 500
_NOUN = r"(product|item|article|video|song|track|content|recommendation|page)s?"
_LIST = r"(cart|basket|bag|wishlist|watchlist|playlist|list|favou?rites)"
# What a type's name says, with its nouns and separators removed. The first match decides.
_MEANINGS = {
    "dislike": (
        r"(order)?(dislike|unlike|unfavou?rite|thumbs?down|downvote|notinterested|hide|hidden|skip"
        rf"|skipp|return|refund|cancell?(ation)?|(remove|delete)d?((from)?{_LIST})?|{_LIST}remove)"
        r"((ed)?order)?"
    ),
    "shown": (
        r"(list|promotion)?(impression|impress|shown|display|exposure|expose|inview|serve)"
        r"|view(ed)?(list|promotion|searchresults)|(list|promotion)(view|filter)"
    ),
    "purchase": (
        r"(ecommerce|inapp|complete|completed|place|placed)?(purchase|buy|bought|order|transaction"
        r"|sale|sold|paid|booking|book|rent|rental|conversion)(complete|place)?|checkoutcomplete"
    ),
    "consumption": r"play|playback|watch|listen|stream|download|install|checkin|apply|enroll?",
    "checkout": (
        r"(add(ed)?(to)?)?(cart|basket|bag)(add)?|add|add(payment|shipping)info|orderupdate"
        r"|(begin|start|started|initiate)?checkout(start|progress|stepview|stepcomplete)?"
    ),
    "browsing": (
        r"(detail|promotion)?(view|click|select|tap|open|read|visit|browse)(details?|promotion)?"
        rf"|pv|details?|(add(ed)?(to)?|view(ed)?)?{_LIST}(add|view)?|like|love|fav|favou?rite"
        r"|collect|save|bookmark|follow|share|comment|rate|rating|review|thumbs?up|upvote"
    ),
}
# Besides the usual names, a column with one of these holds event types if its cells show it.
VAGUE_NAMES = (
    r"(event|user|transaction|txn|order|line|record|entry|document|invoice|sale)?"
    r"(type|kind|action|activity|event|behaviou?r|verb)(type|name)?"
)
# The first of these meanings that a log has is its goal, and the others are interests.
_GOALS = ("purchase", "consumption", "checkout", "browsing")
# A stronger goal that first occurs so many days into the log needs the user's confirmation.
_SETTLED_DAYS = 2


def event_type_meaning(event_type: str) -> str | None:
    """A key of `_MEANINGS`, or None for a name that says nothing certain."""
    name = re.sub(_NOUN, "", normalised_name(event_type))
    fitting = (key for key, verb in _MEANINGS.items() if re.fullmatch(rf"({verb})(e?d|s)?", name))
    return next(fitting, None)


def event_roles(
    source: SourceSettings, first_days: Mapping[str, int], last_day: int | None = None
) -> EventRoles | Question | None:
    """Completes `source.events`, so that every type of the log has a role.

    `first_days` has the day on which each type, in lower case, first occurs. A run also gives the
    `last_day` that it reads, and is then asked before its goal changes from that of earlier nights.
    Returns None for a log whose events are all goals because it has no types.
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
    said = source.events or EventRoles()
    roles = {role: list(names) for role, names in said}
    unsaid = {name: event_type_meaning(name) for name in sorted(first_days.keys() - said.by_type())}
    for role in ("shown", "dislike"):
        roles[role] += [name for name, meaning in unsaid.items() if meaning == role]
    liked = {name: meaning for name, meaning in unsaid.items() if meaning in (*_GOALS, None)}
    present = {*liked.values(), *map(event_type_meaning, said.goal)}
    strongest = next((meaning for meaning in _GOALS if meaning in present), None)
    # A log's only type can be nothing but its goal, whatever it is called.
    is_alone = len(liked) == 1 and not (said.goal or said.interest)
    unknown = [] if is_alone else [name for name, meaning in liked.items() if not meaning]
    goals = [name for name, meaning in liked.items() if meaning == strongest]
    goals = [] if said.goal and strongest == "browsing" else [x for x in goals if x not in unknown]
    roles["goal"] += goals
    roles["interest"] += [name for name in liked if name not in goals]

    if unknown:
        listed = as_yaml(quotable(unknown))
        doubt = f"Column {columns.type} has types whose meaning is unknown: {listed}."
    elif goals and said.goal:
        doubt = f"Column {columns.type} has {as_yaml(goals)}, which could be a further goal."
    elif goals and last_day is not None and _is_new(goals, list(liked), first_days, last_day):
        doubt = f"Column {columns.type} has begun to hold {as_yaml(goals)}, a new goal for lists."
    elif first_days and not roles["goal"]:
        doubt = f"Column {columns.type} has no type that lists could aim at."
    else:
        return EventRoles.model_validate(roles)
    advice = "Each type belongs under goal, interest, shown or dislike, so check this suggestion."
    return Question(
        "events", f"{doubt} {advice}", [{role: quotable(x) for role, x in roles.items() if x}]
    )


def _is_new(goals: list[str], liked: list[str], first_days: Mapping[str, int], last: int) -> bool:
    """Whether the log had none of these goals for most of its days."""
    start, first_goal = (min(first_days[name] for name in names) for names in (liked, goals))
    return first_goal - start >= max(_SETTLED_DAYS, last - first_goal + 1)
