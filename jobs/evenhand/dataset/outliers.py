from evenhand.dataset.popularity import outlier_items, outlier_users_warning, user_limit  # noqa: F401
