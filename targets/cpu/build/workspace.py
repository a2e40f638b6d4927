"""Plans where a program's values live. Sizes and offsets are in bytes for each row."""

from aotpack.targets.cpu.build.packing import ALIGNMENT


class Workspace:
    """First fit. A step's few live values therefore keep to the same, cached, memory."""

    def __init__(self) -> None:
        self.size = 0
        self._ends: dict[int, int] = {}  # of the regions in use, by their offsets

    def allocate(self, size: int) -> int:
        size += -size % ALIGNMENT
        offset = 0
        for start, end in sorted(self._ends.items()):
            if start - offset >= size:
                break
            offset = end
        self._ends[offset] = offset + size
        self.size = max(self.size, offset + size)
        return offset

    def free(self, offset: int) -> None:
        del self._ends[offset]
