"""Removes the passages in which releases up to 0.2 wrote users' ids into messages and reports.

Today's messages name no user, but stored ones stay in a home until `forget` comes by. A passage
goes whoever it names, so nothing here has to recognise an id.
"""

import re

# One letter, so that a cleaned line of a log always fits where the line was.
MASK = "*"
# Text without any of these phrases has no such passage.
MARKER_PHRASES = ("The user", "(observed: ", "its first row is ", ", such as:")

# The group of each pattern is what goes.
_ANYWHERE = (
    # The warning about a bot.
    r"The user\s+“(.{1,1000}?)”\s+holds\b",
    # What a check on users, or on whole rows, found in release 0.1.
    r"\bexpect_\w+(?: on user)? \(observed: (.+?)(?:\)[.;](?:\s|<|$)|$)",
    # The first row of a file that has no header.
    r"its first row is (.{1,2000}?)(?: \(if that is no header|$)",
)
# The examples of rejected rows, with which an error ended. In a note, people's own text follows.
_IN_MESSAGES = (*_ANYWHERE, r"(?:all|rows) are in [^\n]+?, such as:((?:(?!\n\n).)+)")
# The table of checks in a report of release 0.1.
_IN_REPORTS = (*_ANYWHERE, r"</b> Expect [^<(]*(?:\(user\))?</td>\s*<td>([^<]+)</td>")


def clean_message(message: str) -> str:
    """Returns a warning, an error or a line of a log without those passages."""
    return _without(_IN_MESSAGES, message)


def clean_report(page: str) -> str:
    """Returns a report's HTML without those passages."""
    return _without(_IN_REPORTS, page)


def _without(patterns: tuple[str, ...], text: str) -> str:
    def masked(match: re.Match[str]) -> str:
        start, end = (position - match.start() for position in match.span(1))
        return match[0][:start] + MASK + match[0][end:]

    for pattern in patterns:
        text = re.sub(pattern, masked, text, flags=re.DOTALL)
    return text
