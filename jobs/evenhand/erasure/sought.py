"""The users whom a sweep looks for."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.erased import Erased


class Sought:
    """Everybody in the record, of whom those in `ids` are also known in clear.

    The record finds an id that stands alone, as in a table. Only `ids` can be found in free text.
    """

    def __init__(self, erased: Erased, ids: Iterable[str] = ()) -> None:
        self.erased, self.ids = erased, tuple(ids)
        # The erased ids that some table held.
        self.met: set[str] = set()
        self._tested = pa.array([], pa.string())

    def __contains__(self, user: str) -> bool:
        return user in self.erased

    def among(self, users: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """For each id, whether it was erased.

        Every version holds much the same users, so each id's digest is worked out only once.
        """
        users = users.cast(pa.string())
        distinct = users.unique()
        new = distinct.filter(pc.invert(pc.is_in(distinct, self._tested)))
        self.met.update(new.filter(self.erased.among(new)).to_pylist())
        self._tested = pa.concat_arrays([self._tested, new])
        return pc.is_in(users, pa.array(self.met, pa.string()))
