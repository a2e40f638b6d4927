"""The ids of the results that are still to come."""

import sqlite3
from collections.abc import Iterable

from aotpack.runtime.errors import AotpackError


class Ledger:
    """A set, in a temporary file that no kill can leave behind, so that its memory is constant."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._table = sqlite3.connect("")
        self._table.execute("CREATE TABLE awaited (id TEXT PRIMARY KEY) WITHOUT ROWID")
        try:
            self._table.executemany("INSERT OR IGNORE INTO awaited VALUES (?)", zip(ids))
        except sqlite3.OperationalError as error:
            raise AotpackError(f"cannot list the batch's inputs in TMPDIR: {error}") from None
        self.total: int = self._table.total_changes
        self.left = self.total

    def take(self, result_id: str) -> bool:
        """Whether it was still to come."""
        count = self._table.execute("DELETE FROM awaited WHERE id = ?", [result_id]).rowcount
        self.left -= count
        return bool(count)

    def close(self) -> None:
        self._table.close()
