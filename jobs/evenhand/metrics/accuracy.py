from evenhand.metrics.per_user import hit_metrics, in_same_row, ndcg  # noqa: F401
