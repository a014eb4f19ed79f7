"""What `auto` did on one fold, and why: for the report, the manifest and MLflow."""

from pydantic import BaseModel

RANKER, BLEND = "ranker", "blend"


class Account(BaseModel):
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
    reliance: dict[str, float] = {}

    @property
    def warnings(self) -> list[str]:
        return [] if self.method == RANKER else [self.sentence]
