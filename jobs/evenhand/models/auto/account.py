"""What `auto` did on one fold, and why: for the report, the manifest and MLflow."""

from collections.abc import Mapping

from pydantic import BaseModel

RANKER, BLEND = "ranker", "blend"


class Diagnostics(BaseModel):
    # What orders the lists: the ranker, the blend, or the source of this name.
    method: str
    # Why, in words.
    sentence: str
    # The windows that it learnt from, and their sampled users.
    windows: int = 0
    users: int = 0
    # Of each source, the blend and the ranker, for those users. The ranker's is cross-validated.
    ndcg: dict[str, float] = {}
    # Each group of features' share of the ranker's gain.
    feature_importance: dict[str, float] = {}


def warnings_for_folds(accounts: Mapping[str, Diagnostics]) -> list[str]:
    """What to say of `auto`, given its account on each fold. The first makes the lists.

    The folds follow the test fold's method, but the oldest may have too little for a ranker.
    """
    if not accounts:
        return []
    main = next(iter(accounts.values()))
    warnings = [] if main.method == RANKER else [main.sentence]
    return warnings + [
        f"On the {fold} fold, auto's method is {other.method} and not {main.method}, so what was "
        "measured there may not hold for these lists."
        for fold, other in accounts.items()
        if other.method != main.method
    ]
