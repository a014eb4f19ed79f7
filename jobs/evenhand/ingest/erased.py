"""The record of erased users, which recognises their ids without holding them."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import EvenhandError
from evenhand.storage import Location

_SALT_BYTES = _DIGEST_BYTES = 16
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:\.0+)?")


def spellings(user: str) -> tuple[str, ...]:
    """Returns the ways in which a log may write this id, the plainest first.

    A tool such as pandas writes 17042 as 17042.0 once the column has a gap, so erasure takes the
    two for one user, whatever `source.whole_ids` says. Nor do spaces around an id make another.
    """
    trimmed = user.strip()
    number = _WHOLE_NUMBER.fullmatch(trimmed)
    usual = (number[1], f"{number[1]}.0") if number else (trimmed,)
    return usual if user in usual else (*usual, user)


@dataclass(frozen=True)
class ErasedUsers:
    """Salted digests of the ids that `evenhand forget` was given.

    They are stored in the pipeline's folder `erased`, as a file for each request, so that two
    requests at once lose nothing.
    """

    # The digests that were made with each salt. Requests reuse the first salt that they find.
    digests: dict[bytes, frozenset[bytes]]

    @staticmethod
    def read(root: Location) -> "ErasedUsers":
        """Reads the record under `root`, the pipeline's folder."""
        digests: dict[bytes, frozenset[bytes]] = {}
        for file in (root / "erased").children():
            if file.name.endswith(".json"):
                try:
                    request = file.read_json()
                    salt = bytes.fromhex(request["salt"])
                    in_file = frozenset(map(bytes.fromhex, request["digests"]))
                except (ValueError, LookupError, TypeError):
                    raise EvenhandError(
                        f"{file} is damaged, so erased users could come back. Restore it, or "
                        "delete it and repeat that `evenhand forget`."
                    ) from None
                digests[salt] = digests.get(salt, frozenset()) | in_file
        return ErasedUsers(digests)

    @staticmethod
    def record(root: Location, users: Iterable[str]) -> "ErasedUsers":
        """Adds `users` to the record, and returns the whole of it."""
        known = ErasedUsers.read(root)
        salt = next(iter(known.digests), None) or secrets.token_bytes(_SALT_BYTES)
        new_users = {spellings(user)[0] for user in users if user not in known}
        if new_users:
            digests = sorted(_digest(user, salt).hex() for user in new_users)
            request = {"salt": salt.hex(), "digests": digests}
            (root / "erased" / f"{secrets.token_hex(8)}.json").write_json(request)
        return ErasedUsers.read(root)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies who is in the record. It is empty if nobody is.

        Whatever was cleared of these users stores it, and is cleared again once it differs.
        """
        digests = sorted(digest for known in self.digests.values() for digest in known)
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else ""

    def __len__(self) -> int:
        return sum(map(len, self.digests.values()))

    def __contains__(self, user: str) -> bool:
        """Whether the user was erased, under any of the id's `spellings`."""
        for salt, known in self.digests.items():
            for spelling in spellings(user):
                if _digest(spelling, salt) in known:
                    return True
        return False

    def among(self, users: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """Returns, for each id, whether it was erased. A null was not."""
        distinct = users.unique().drop_null().to_pylist() if self else []
        return pc.is_in(users, pa.array([user for user in distinct if user in self], users.type))

    def is_named_in(self, text: str) -> bool:
        """Whether a field or a word of a malformed row, whose user is unknown, is an erased id."""
        fields = re.split(r"""[,;|\t\n"'{}\[\]]|::""", text)
        words = {word for field in fields for word in (field.strip(), *re.split(r"[\s:]", field))}
        return any(word in self for word in words if word)


def _digest(user: str, salt: bytes) -> bytes:
    # Copying a hash is quicker than setting one up, and every user of a log is tested.
    digest = _salted_hash(salt).copy()
    digest.update(user.encode("utf-8", "surrogatepass"))
    return digest.digest()


@cache
def _salted_hash(salt: bytes) -> hashlib.blake2b:
    return hashlib.blake2b(digest_size=_DIGEST_BYTES, salt=salt)
