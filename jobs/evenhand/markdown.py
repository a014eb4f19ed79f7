"""Puts text into the Markdown of Airflow's notes and MLflow's descriptions."""

import re


def escape_markdown(text: str) -> str:
    """Escapes one line of text, so that it makes no link, image, HTML or emphasis."""
    # An underscore between letters or digits has no meaning in Markdown, and names have many.
    return re.sub(r"[\\`*\[\]<>~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
