"""The documented limits. Input past one is refused before the work that it would overwhelm."""

# The length of a list, and the number of candidates for each user.
MAX_K = 1_000
MAX_DEPTH = 5_000

MAX_FACTORS = 1_024
# The driver holds arrays with a row for each item.
MAX_ITEMS = 5_000_000
MAX_ID_CHARACTERS = 512
MAX_LINE_BYTES = 1 << 20
# Of the items' factors. They are broadcast, so the driver and every Python worker hold a copy.
MAX_FACTOR_BYTES = 4 << 30
# However many cores it has, one task takes on no more events or pairs. More are spread over Spark.
MAX_TASK_ROWS = 200_000_000
# Of `Training.matrix`, which brings them to the driver.
MAX_MATRIX_PAIRS = 100_000_000
# A larger basket is left out: its pairs grow with the square of its size, and each says little.
MAX_BASKET = 500
# A table of the pairs of items in baskets is broadcast. A wide catalogue gets fewer neighbours an
# item, to stay within this.
MAX_BASKET_PAIRS = 30_000_000
MAX_SHELVES = 20
# Of a backtest. Each fits every model twice.
MAX_CUTOFFS = 52
# Of the entries of `guarantees.exposure`.
MAX_GUARANTEES = 10
