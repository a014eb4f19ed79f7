"""The schema of each table that passes between the stages, as Spark DDL.

After the prepare stage, users and items are numbers that follow id order (shorter ids first, then
bytewise), so a tie goes to the smaller number. Each fold numbers its own training items from 0.
Its other items, the *untrained* ones, come after them. Times are microseconds since 1970.
"""

DAY_MICROS = 86_400_000_000

# `value`, `type`, `title` and `basket` are null unless the source maps them. Exact copies are still
# present. Guests' rows, which have a basket and no user, are a table of their own.
EVENTS = (
    "user string, item string, time timestamp, value double, type string, dislike boolean, "
    "title string, basket string"
)

# The same events, for a source that maps a price. It is null where a row has none.
PRICED_EVENTS = f"{EVENTS}, price double"
# The same events, with the cells of `source.columns.user_attributes`, joined into one text.
EVENT_ATTRIBUTES = "user string, time timestamp, user_attributes string"
# The rows of a users file, with their attributes joined likewise. A rejected row has a `reason`,
# and neither an id nor cells.
USER_ROWS = "id string, position long, cells string, reason string"

USERS = "user int, id string"
ITEMS = "item int, id string"

# A user's distinct events in time order, without those that were only shown. `key` is a hash of the
# user's id, and `copies` counts the exact copies that were dropped. Each guest's basket is a
# timeline without `user`. Optional arrays, with an entry for each event:
#   values            if the run reads them
#   prices            if the log has them, and NaN for an event without one
#   types             if a model reads them: the type's place in `NumberedLog.event_types`, or -1
#   weights           if `source.type_weights` is set: the weight of the event's type
#   relative_weights  if types differ in weight: the same on a scale that ends at 1
#   interests         if the log has any: true for an interest
#   dislikes          if the log has any: true for a dislike
#   baskets           if shelves read that column: a hash of the basket's id, or `NO_BASKET`
#   held_out          if the caller of the API brings their own split
TIMELINES = "user int, key int, copies int, items array<int>, times array<long>"
NO_BASKET = 0

# A basket's distinct items, ascending, and the time of its first event. `lot` is a number in [0, 1]
# from a hash of the basket, by which baskets are sampled.
BASKETS = "lot double, time long, items array<int>"

# A user's items in one fold.
#   history    the distinct training items, ascending, without dislikes. A cold user has none
#   truth      the items of the held-out goals, in order of their first event, without dislikes
#   also_seen  the other catalogue items that count as seen: disliked ones, and those of events that
#              the `prepare` filters removed
# The columns below follow where they are needed.
HISTORIES = "user int, history array<int>, truth array<int>, also_seen array<int>"
# The timelines' hash of the user's id, which every fold's histories have.
KEY = "key int"
# For a model with `input: counts`. It is aligned with `history`.
COUNTS = "counts array<float>"
# For a model with `input: value`. They are aligned with `history` and `truth`.
VALUES = "values array<float>, truth_values array<float>"
# For such a model, in a log with dislikes: `history`, `values`, `truth` and `truth_values` with the
# dislikes among them. In `signed_ratings`, no dislike is above 0.
RATINGS = (
    "rated array<int>, ratings array<float>, signed_ratings array<float>, "
    "truth_rated array<int>, truth_ratings array<float>"
)
# For a model that `reads_times`: the events behind `history`, oldest first. An item is there once
# for each instant at which the user had an event for it.
VISITS = "visits array<int>, times array<long>"
# For a model that `reads_types`, in a log with several: aligned with `visits`, a bit for each of
# `NumberedLog.event_types` that the visit had.
VISIT_TYPES = "visit_types array<int>"
# If types differ in weight: for each item of `history`, the highest relative weight of its events.
HISTORY_WEIGHTS = "history_weights array<float>"
# In a log with interests, `history` and `visits` include those, and these columns have the goals
# alone. A user has then seen `goals` and `also_seen`, and not all of `history`.
GOALS = "goals array<int>"
GOAL_VISITS = "goal_visits array<int>, goal_times array<long>"
# With `rules.repeats`, in a log with dislikes: the items that stay off the list even so.
DISLIKED = "disliked array<int>"
# If the fold has untrained items: those of them that the user has seen.
SEEN_UNTRAINED = "seen_untrained array<int>"

# `items` and `scores` are best first. The first `depth` are the model's top; the rest are reserves
# that give FA*IR enough of each group. `popular` is the user's top k by popularity, under the same
# rules. If a model made the candidates, more columns follow: `trending`, which is like `popular`;
# the columns of the histories that rules read; further models' scores, aligned with `items`; and
# the proposals for guarantees.
CANDIDATES = (
    "user int, history array<int>, truth array<int>, items array<int>, scores array<float>, "
    "depth int, popular array<int>"
)

# The top k in display order. `sources` says where each came from, as an index into `SOURCES`. The
# score of a fallback item is its `Catalogue.fallback_scores`. `base` is the list before re-ranking.
LISTS = "user int, items array<int>, scores array<float>, sources array<tinyint>, base array<int>"
SOURCES = ("model", "popular", "trending", "pin", "new", "guarantee")
FROM_MODEL, PINNED, NEW, GUARANTEED = map(SOURCES.index, ("model", "pin", "new", "guarantee"))

# With `reasons`, this follows in the candidates and the lists for users, aligned with `items`.
BECAUSE = "because array<int>"
NO_REASON = -1

# With `reasons`, `because string` follows.
PUBLISHED = "user string, item string, rank int, score float, source string"


def list_column(label: str) -> str:
    """Returns the name of the array column in which the metrics find the lists with this label."""
    return f"list_{label}"


def field_names(schema: str) -> list[str]:
    """Returns the names of the columns of one of these schemas."""
    return [field.split()[0] for field in schema.split(", ")]


# Without a basket column, a longer pause between a user's events begins another basket.
BASKET_GAP_MICROS = 3_600_000_000
