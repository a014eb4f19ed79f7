"""What the report calls each metric, and how it prints it."""

from typing import NamedTuple


class Term(NamedTuple):
    name: str
    meaning: str
    style: str = ".4f"

    def show(self, value: float | None) -> str:
        return "–" if value is None else format_number(value, self.style)

    @property
    def is_share(self) -> bool:
        return self.style.endswith("%")

    def difference(self, before: float | None, after: float | None) -> str:
        """A share's change in points, between the figures as they are shown; any other's in %."""
        if before is None or after is None:
            return ""
        if self.is_share:
            old, new = (float(format(x, self.style).removesuffix("%")) for x in (before, after))
            return f"{format_number(new - old, '+z.1f')} points"
        return format_change(after / before - 1) if before else ""


SECTIONS = {
    "Accuracy": {
        "ndcg": Term("nDCG", "Hits, counting more near the top of the list"),
        "precision": Term("Precision", "Share of a list's places that are hits"),
        "recall": Term("Recall", "Share of the user's held-out items that is found"),
        "hit_rate": Term("Hit rate", "Share of users with a hit"),
        "map": Term("MAP", "Mean of the precision at each hit"),
        "ndcg_served": Term("nDCG, served", "Over users who have a list"),
        "precision_served": Term("Precision, served", "Over users who have a list"),
        "users_served": Term("Users served", "Test users who have a list", ",.0f"),
    },
    "Popularity of a test user's list": {
        "arp": Term("ARP", "Users that a listed item already has; lower is more novel", ",.1f"),
        "arp_norm": Term("ARP, scaled", "As a share of the most popular item's users", ".1%"),
        "epc": Term("EPC", "Share of users to whom a listed item is new", ".1%"),
        "aplt": Term("APLT", "The long tail's share of a list", ".1%"),
        "aplt_discounted": Term("APLT, discounted", "Counting more near the top", ".1%"),
        "aclt": Term("ACLT", "Long-tail items in a list", ".2f"),
        "demographic_disparity": Term(
            "Disparity", "Protected items' share of a list, less that of the catalogue", "+.3f"
        ),
        "popc": Term("PopC", "Popularity of the listed categories; 1 is the top one", ".3f"),
    },
    "Spread of the test users' lists": {
        "coverage": Term("Coverage", "Share of the catalogue on these users' lists", ".1%"),
        "tail_coverage": Term("Tail coverage", "The same for the long tail", ".1%"),
        "gini": Term("Gini", "Inequality of recommendations; 0 is even", ".3f"),
        "gini_diversity": Term("Gini diversity", "The reverse; 1 is even", ".3f"),
        "popi": Term("PopI", "Area under the PopI curve; higher is less biased"),
        "expp": Term("ExpP", "Gap from equal exposure for all items; lower is better"),
        "expr": Term("ExpR", "Gap from exposure that follows demand; lower is better"),
    },
}
# The table shows these, and folds the others away.
MAIN_METRICS = ("ndcg", "precision", "recall", "hit_rate", "arp", "aplt", "coverage", "gini")
DISTANCES = {
    "distt": Term("DistT", "The route along a list, from first place to last", ",.1f"),
    "distu": Term("DistU", "From the user's midpoint to each listed place, summed", ",.1f"),
}
METRIC_TERMS = {
    key: term for terms in (*SECTIONS.values(), DISTANCES) for key, term in terms.items()
}

# The names that stand alone: in tiles, on axes, and in the tables that commands print.
HEADLINES = {
    "coverage": "Catalogue coverage",
    "aplt": "Long tail's share of a list",
    "gini": "Inequality (Gini; 0 is even)",
    "arp": "Popularity of listed items",
    "aclt": "Long-tail items in a list",
    "ndcg": "Accuracy (nDCG)",
    "recall": "Recall",
    "distu": "Distance from user, km",
}
# What a summary shows of the finished lists, and of the test on held-out events.
EXPOSURE = ("coverage", "aplt", "gini", "arp")
TESTED = ("ndcg", "recall", "distu")
MODEL_ALONE, FINAL_LISTS = "Model alone", "Final lists"

COUNTS = {
    "rows": "Rows read",
    "filtered": "Rows filtered out, erased, or without a user",
    "rejected": "Rows rejected as unusable",
    "later": "Rows after the date, or unfinished",
    "duplicates": "Exact copies dropped",
    "events": "Events",
    "goals": "Goals among them, such as purchases",
    "interests": "Interests among them, such as views",
    "shown": "Events that only show an item, which are not used",
    "dislikes": "Dislikes among them",
    "users": "Users",
    "training_events": "Events that the test's model learnt from",
    "training_users": "Users with such events",
    "test_users": "Test users",
    "cold_users": "Test users without a history",
    "truth_pairs": "Held-out pairs of user and item",
    "cold_items": "Held-out items without earlier events",
}


def format_number(value: float, style: str) -> str:
    return format(value, style).replace("-", "−")


def format_change(share: float) -> str:
    return format_number(share, "+z,.1%")
