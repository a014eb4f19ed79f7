"""Takes erased users out of what Evenhand wrote: tables, pages, messages, logs and services."""
