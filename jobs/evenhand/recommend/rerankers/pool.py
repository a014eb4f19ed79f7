from evenhand.recommend.rerankers.base import Pool, Rerank  # noqa: F401
