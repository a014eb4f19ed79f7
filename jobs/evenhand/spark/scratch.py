from evenhand.home import is_owned_by_user, private_scratch, remove_abandoned_scratch  # noqa: F401
