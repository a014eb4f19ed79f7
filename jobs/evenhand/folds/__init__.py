"""From events to folds: ids, timelines, splits and histories."""
