from evenhand.models.topk import cut_with_reserves, top_k, top_with_reserves  # noqa: F401
