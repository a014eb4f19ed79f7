"""The record of who was erased. It recognises their ids without holding them."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import EvenhandError
from evenhand.storage import Location

_SALT_BYTES = _DIGEST_BYTES = 16


@dataclass(frozen=True)
class Erased:
    """Salted digests of ids. Each request is a file of its own, so two at once lose nothing."""

    # The digests that were made with each salt. Requests reuse the first salt that they find.
    digests: dict[bytes, frozenset[bytes]]

    @staticmethod
    def read(root: Location) -> "Erased":
        """Reads the record under `root`, the pipeline's folder."""
        digests: dict[bytes, frozenset[bytes]] = {}
        for file in (root / "erased").children():
            if file.name.endswith(".json"):
                try:
                    request = file.read_json()
                    salt = bytes.fromhex(request["salt"])
                    found = frozenset(map(bytes.fromhex, request["digests"]))
                except (ValueError, LookupError, TypeError):
                    raise EvenhandError(
                        f"{file} is damaged, so erased users could come back. Restore it, or "
                        "delete it and repeat that `evenhand forget`."
                    ) from None
                digests[salt] = digests.get(salt, frozenset()) | found
        return Erased(digests)

    @staticmethod
    def record(root: Location, users: Iterable[str]) -> "Erased":
        """Adds `users` to the record, and returns the whole of it."""
        known = Erased.read(root)
        salt = next(iter(known.digests), None) or secrets.token_bytes(_SALT_BYTES)
        if new := sorted({_digest(user, salt).hex() for user in users if user not in known}):
            request = {"salt": salt.hex(), "digests": new}
            (root / "erased" / f"{secrets.token_hex(8)}.json").write_json(request)
        return Erased.read(root)

    def __len__(self) -> int:
        """How many users were erased. It only ever grows, so it also dates the record."""
        return sum(map(len, self.digests.values()))

    def __contains__(self, user: str) -> bool:
        return any(_digest(user, salt) in known for salt, known in self.digests.items())

    def among(self, users: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """For each id, whether it was erased. A null was not."""
        distinct = users.unique().drop_null().to_pylist() if self else []
        return pc.is_in(users, pa.array([user for user in distinct if user in self], users.type))

    def is_named_in(self, text: str) -> bool:
        """Whether a field or a word of a malformed row, whose user is unknown, is an erased id."""
        fields = re.split(r"""[,;|\t\n"'{}\[\]]|::""", text)
        words = {word for field in fields for word in (field.strip(), *re.split(r"[\s:]", field))}
        # Under source.whole_ids, the user 17850 is written 17850.0.
        return any(word in self or word.removesuffix(".0") in self for word in words if word)


def _digest(user: str, salt: bytes) -> bytes:
    text = user.encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=_DIGEST_BYTES, salt=salt).digest()
