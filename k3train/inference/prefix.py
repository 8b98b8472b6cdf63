"""The prefix cache's bookkeeping: which tokens each slot of the pool stands for."""

from collections import OrderedDict
from collections.abc import Sequence

_ROOT = -1
# The slot of the block before, and this block's tokens.
_Key = tuple[int, tuple[int, ...]]


class PrefixTree:
    """A slot holds one block's entries and the state after it, so it has both or neither.

    A block is short where a prompt or a response ended, and then has no children.
    """

    def __init__(self, slots: int, block: int) -> None:
        self.size, self.block = slots, block
        # Least recently used first. A parent always comes after its children, so the first is a leaf.
        self._slots: OrderedDict[_Key, int] = OrderedDict()

    def _whole_blocks(self, ids: Sequence[int]) -> tuple[list[_Key], int]:
        """Those that are cached, from the start of `ids`, and the slot of the last."""
        path, parent = [], _ROOT
        for end in range(self.block, len(ids) + 1, self.block):
            key = parent, tuple(ids[end - self.block : end])
            if (slot := self._slots.get(key)) is None:
                break
            path.append(key)
            parent = slot
        return path, parent

    def _use(self, path: list[_Key]) -> None:
        for key in reversed(path):
            self._slots.move_to_end(key)

    def match(self, ids: Sequence[int]) -> tuple[list[int], int]:
        """The slots of the longest cached prefix of `ids`, and its length."""
        if not self._slots:
            return [], 0
        path, parent = self._whole_blocks(ids)
        start = len(path) * self.block
        for end in range(min(len(ids), start + self.block - 1), start, -1):
            if (key := (parent, tuple(ids[start:end]))) in self._slots:
                path.append(key)
                break
        self._use(path)
        return [self._slots[key] for key in path], sum(len(tokens) for _, tokens in path)

    def add(self, ids: Sequence[int]) -> int | None:
        """The slot to fill with the last block of `ids`.

        None if it is cached already, if a block before it is not, or if those take the whole pool.
        """
        earlier = (len(ids) - 1) // self.block
        path, parent = self._whole_blocks(ids[: earlier * self.block])
        self._use(path)
        if len(path) < earlier or earlier == self.size:
            return None
        key, slot = (parent, tuple(ids[earlier * self.block :])), None
        if key not in self._slots:
            slot = len(self._slots) if len(self._slots) < self.size else self._slots.popitem(last=False)[1]
            self._slots[key] = slot
        self._use([*path, key])
        return slot
