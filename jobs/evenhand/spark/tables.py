"""The schema of each table, once, as Spark DDL.

Past `prepare`, users and items are numbers that follow id order (shorter ids first, then
bytewise), so a tie goes to the smaller number. Each fold numbers its own training items from 0;
items that only its test events know come after them.
"""

# `value`, `type`, `title` and `basket` are null unless the source maps them. Exact copies are still
# present. Guests' rows, which have a basket and no user, are a table of their own.
EVENTS = (
    "user string, item string, time timestamp, value double, type string, dislike boolean, "
    "title string, basket string"
)

USERS = "user int, id string"
ITEMS = "item int, id string"

# A user's distinct events in time order, and how many exact copies were dropped. `key` is a hash of
# the user's id, and times are microseconds since 1970. `values` and `weights` (of event types)
# follow where the run reads them, `dislikes` and `interests` where the log has any, `baskets`
# (hashes of their ids, or `NO_BASKET`) where it has that column, and `relative_weights` (up to 1)
# where types differ in weight. Each guest's basket is a timeline without `user`. Events that were
# only shown are in no timeline.
TIMELINES = "user int, key int, copies int, items array<int>, times array<long>"
DAY_MICROS = 86_400_000_000
NO_BASKET = 0

# A basket's distinct items, ascending, and the time of its first. `lot` is drawn from [0, 1].
BASKETS = "lot double, time long, items array<int>"

# `history` is the distinct training items, ascending, and is empty for a cold user. `truth` is the
# held-out goals in order of first visit. Neither holds what the user dislikes. `also_seen` is the
# other catalogue items that the user has met: disliked, or in events that `prepare` removed.
# Models that ask also get `counts` and `values`, aligned with `history`, and `truth_values`,
# aligned with `truth`. With `rules.repeats`, `disliked` follows where the log has dislikes.
HISTORIES = "user int, history array<int>, truth array<int>, also_seen array<int>"

# This follows where a fold has untrained items: those of them that the user has met.
SEEN_UNTRAINED = "seen_untrained array<int>"

# These follow where a model `reads_times`: the timelines' `key`, and the events behind `history`,
# oldest first. An item is there once for each instant at which the user took it.
VISITS = "key int, visits array<int>, times array<long>"

# Where types differ in weight, this follows: the highest relative weight among the user's events
# for each item of `history`.
HISTORY_WEIGHTS = "history_weights array<float>"

# In a log with interests, `history` and `visits` hold those too, and these follow with the goals
# alone. A user has then seen `goals` and `also_seen`, and not all of `history`.
GOALS = "goals array<int>"
GOAL_VISITS = "goal_visits array<int>, goal_times array<long>"

# These follow too where models read the values of a log with dislikes. They are `history`,
# `values`, `truth` and `truth_values` with the dislikes among them. In `signed_ratings` no dislike
# is above 0.
RATINGS = (
    "rated array<int>, ratings array<float>, signed_ratings array<float>, "
    "truth_rated array<int>, truth_ratings array<float>"
)

# `items` and `scores` are best first. The first `depth` are the model's top; the rest are reserves
# that give FA*IR enough of each group. `popular` is the user's top k by popularity, under the same
# rules. Where a model made them, `trending` follows in the same way, then the histories' other
# columns that rules read, and then the scores of further models, aligned with `items`.
CANDIDATES = (
    "user int, history array<int>, truth array<int>, items array<int>, scores array<float>, "
    "depth int, popular array<int>"
)

# The top k in display order, with the place of each one's source in `SOURCES`. A fallback's score
# is in `Catalogue.shares`. `base` is the list before re-ranking.
LISTS = "user int, items array<int>, scores array<float>, sources array<tinyint>, base array<int>"
SOURCES = ("model", "popular", "trending", "pin", "new")
FROM_MODEL, PINNED, NEW = map(SOURCES.index, ("model", "pin", "new"))

# With `reasons`, this follows in the candidates and the lists for users, aligned with `items`.
BECAUSE = "because array<int>"
NO_REASON = -1

# With `reasons`, `because string` follows.
PUBLISHED = "user string, item string, rank int, score float, source string"


def list_column(label: str) -> str:
    """Metrics read `user, history, truth` and one such array<int> column for each set of lists."""
    return f"list_{label}"


def field_names(schema: str) -> list[str]:
    return [field.split()[0] for field in schema.split(", ")]
