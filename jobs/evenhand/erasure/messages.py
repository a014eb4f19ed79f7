"""Masks erased users in text.

An id such as `7` or `table` is also an ordinary number or word. So text is changed only where a
message is known to speak of a user, and never wherever the id's letters occur.
"""

import html
import re
from collections.abc import Callable

from evenhand.erasure.sought import Sought
from evenhand.errors import naming

# One letter, so that a masked line of a log always fits where the line was.
MASK = "*"
OPENING, CLOSING = naming("\0").split("\0")

_COUNT = r"(?:[\d,]+ unexpected, such as )?(?![\d,]+ unexpected)"
# Where messages quote the log: what a check on users or on whole rows observed (as a sentence, in
# a report's table and alone, as release 0.1 stored it), and the examples of rejected rows.
_QUOTATIONS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"\bexpect_\w+(?: on user)? \(observed: {_COUNT}(?P<quoted>.*?)(?:\)[.;]|$)",
        rf"</b> Expect [^<(]*(?:\(user\))?</td>\s*<td>{_COUNT}(?P<quoted>[^<]*)</td>",
        r"^(?:[\d,]+ unexpected, such as |(?=\['))(?P<quoted>.*)$",
        r"^  [^\s:][^:\n]*: [^:\n]+: (?P<quoted>.+)$",
    )
]
# Messages cut long values short. A beginning of this length is taken for the id.
_TELLING_LETTERS = 8


def masked(text: str, sought: Sought, decode: Callable[[str], str] = str) -> str:
    """`text` without erased users. `decode` undoes its escapes, as `html.unescape` does."""
    first, *rest = text.split(OPENING)
    text = OPENING.join([first, *(_without_name(after, sought, decode) for after in rest)])

    def without_quotation(match: re.Match[str]) -> str:
        if not any(mentions(decode(match["quoted"]), user) for user in sought.ids):
            return match[0]
        start, end = (at - match.start() for at in match.span("quoted"))
        return match[0][:start] + MASK + match[0][end:]

    for quotation in _QUOTATIONS:
        text = quotation.sub(without_quotation, text)
    return text


def masked_page(page: str, sought: Sought) -> str:
    """A report without the sample lists of erased users, and with its messages masked."""

    def unless_erased(sample: re.Match[str]) -> str:
        return "" if html.unescape(sample[1]) in sought else sample[0]

    page = re.sub(r'(?s)<article data-user="([^"]*)">.*?</article>', unless_erased, page)
    # Reports of release 0.1 have no element around a sample.
    unwrapped = r"(?s)<h3>User <bdi>([^<]*)</bdi>.*?(?=<h3>User <bdi>|</section>)"
    return masked(re.sub(unwrapped, unless_erased, page), sought, html.unescape)


def whole(user: str) -> str:
    """A pattern for the id where it is not part of a longer one, as 7 is of 17, 7.5 and u-7."""
    return rf"(?<!\w)(?<!\w[.@-]){re.escape(user)}(?![.@-]?\w)"


def mentions(quoted: str, user: str) -> bool:
    """Whether some quoted values hold the id, whole or cut short."""
    lengths = range(_TELLING_LETTERS, len(user))
    is_cut_short = "…" in quoted and any(f"{user[:length]}…" in quoted for length in lengths)
    return is_cut_short or (user in quoted and bool(re.search(whole(user), quoted)))


def _without_name(after: str, sought: Sought, decode: Callable[[str], str]) -> str:
    """Masks an erased id at the start of `after`, which follows an opening quotation mark."""
    ends = [mark.start() for mark in re.finditer(CLOSING, after)]
    end = next((end for end in reversed(ends) if decode(after[:end]) in sought), None)
    return after if end is None else MASK + after[end:]
