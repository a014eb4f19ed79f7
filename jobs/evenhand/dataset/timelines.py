from evenhand.dataset.numbered_log import build_timelines, group_events  # noqa: F401
