"""The books of the paged pool: which pages are free, pinned or cached, and which prefixes they hold.

MLA's entries and KDA's checkpoints draw on the same pages. Nothing here touches a device: what must be moved
goes into `copies`, which run in order before the next forward pass. Three rules keep a hit right:

1. `claim` pins all the blocks of a hit before it allocates, as allocating evicts.
2. `match` leaves out what was named in this scheduling step, until `land`.
3. A checkpoint is one `Block` with a page in every group, so `_evict` takes all of them at once.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from k3train.inference.prefix import Key, Prefixes
from k3train.inference.sizes import Layout


class Place(NamedTuple):
    """Some pages of a device, or of the host memory that it evicts to."""

    device: int
    on_host: bool
    pages: tuple[int, ...]


Copy = tuple[Place | int, Place | int]
"""From and to. A number stands for the running state of that row."""


@dataclasses.dataclass(eq=False)
class Block:
    """A page of entries, which holds each of its prefixes from the page's start; or a checkpoint."""

    place: Place
    is_checkpoint: bool
    pins: int = 1
    keys: set[Key] = dataclasses.field(default_factory=set)


class Hit(NamedTuple):
    length: int = 0
    entries: tuple[Block, ...] = ()
    checkpoint: Block | None = None
    shared: int = 0
    """How far the entries alone reach."""
    is_coming: bool = False
    """A longer one is about to land."""


class _Tier:
    """The pages of one device, or those on the host for it."""

    def __init__(self, size: int) -> None:
        self.size, self.free, self.idle_pages = size, list(range(size - 1, -1, -1)), 0
        # What is cached and not pinned, least recently used first.
        self.idle: collections.OrderedDict[Block, None] = collections.OrderedDict()

    def rest(self, block: Block) -> None:
        self.idle[block] = None
        self.idle_pages += len(block.place.pages)

    def wake(self, block: Block) -> None:
        del self.idle[block]
        self.idle_pages -= len(block.place.pages)


class Pool:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.copies = layout, list[Copy]()
        self._tiers = [(_Tier(layout.pages), _Tier(layout.host_pages)) for _ in range(layout.devices)]
        self._entries: dict[Key, Block] = {}
        # By the two parts of a key, so that those between two hash boundaries can be listed.
        self._checkpoints: dict[bytes, dict[bytes, Block]] = {}
        self._unlanded: set[tuple[bool, Key]] = set()
        self._copying: list[Block] = []

    def _tier(self, block: Block) -> _Tier:
        return self._tiers[block.place.device][block.place.on_host]

    def pin(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if not block.pins:
                self._tier(block).wake(block)
            block.pins += 1

    def unpin(self, blocks: Iterable[Block]) -> None:
        """The first will be evicted first. One that holds no prefix is freed."""
        for block in blocks:
            block.pins -= 1
            if not block.pins and block.keys:
                self._tier(block).rest(block)
            elif not block.pins:
                self._tier(block).free += block.place.pages

    def _take(self, device: int, on_host: bool, count: int) -> Place | None:
        tier = self._tiers[device][on_host]
        if len(tier.free) + tier.idle_pages < count:
            return None
        while len(tier.free) < count:
            self._evict(next(iter(tier.idle)))
        return Place(device, on_host, tuple(tier.free.pop() for _ in range(count)))

    def _evict(self, block: Block) -> None:
        """From a device to the host, or else for good."""
        tier, old = self._tier(block), block.place
        tier.wake(block)
        tier.free += old.pages
        if not old.on_host and (new := self._take(old.device, True, len(old.pages))):
            self.copies.append((old, new))
            block.place = new
            return self._tier(block).rest(block)
        for key in list(block.keys):
            self._unname(block, key)

    def allocate(self, device: int, is_checkpoint: bool = False) -> Block | None:
        """A pinned block, unless too many pages are pinned already."""
        place = self._take(device, False, self.layout.groups if is_checkpoint else 1)
        return place and Block(place, is_checkpoint)

    def _unname(self, block: Block, key: Key) -> None:
        block.keys.remove(key)
        if not block.is_checkpoint:
            del self._entries[key]
            return
        del self._checkpoints[key[0]][key[1]]
        if not self._checkpoints[key[0]]:
            del self._checkpoints[key[0]]

    def name_entries(self, block: Block, key: Key, takes_over: bool = False) -> None:
        """A pinned block holds this prefix, or will when the step lands.

        With `takes_over` it holds it already, and in place of any other block, such as the one it copied.
        """
        if (old := self._entries.get(key)) and not takes_over:
            return
        if old:
            self.pin([old] if (is_last := old.keys == {key}) else [])
            self._unname(old, key)
            self.unpin([old] if is_last else [])
        elif not takes_over:
            self._unlanded.add((False, key))
        self._entries[key] = block
        block.keys.add(key)

    def new_checkpoint(self, device: int, key: Key) -> Place | None:
        """Where to save a state before this step lands. None if it is cached already, or there is no room."""
        if old := self._checkpoints.get(key[0], {}).get(key[1]):
            self.pin([old])
            self._copying.append(old)
            return None
        if not (block := self.allocate(device, is_checkpoint=True)):
            return None
        self._checkpoints.setdefault(key[0], {})[key[1]] = block
        block.keys.add(key)
        self._unlanded.add((True, key))
        self._copying.append(block)
        return block.place

    def _has_landed(self, is_checkpoint: bool, key: Key) -> bool:
        return (is_checkpoint, key) not in self._unlanded

    def _page_of(self, key: Key) -> Block | None:
        return self._entries.get(key) if self._has_landed(False, key) else None

    def match(self, prefixes: Prefixes, most: int) -> Hit:
        """The longest prefix, of up to `most` tokens, that has both its entries and a checkpoint."""
        block, page, pages, is_coming = self.layout.block, self.layout.page, list[Block](), False
        while (shared := len(pages) * page) + page <= most and (
            found := self._page_of(prefixes.key(shared + page))
        ):
            pages.append(found)
        whole, reach = pages[:], min(most, shared + page - 1)
        for end in range(reach - reach % block, shared, -block):
            if found := self._page_of(prefixes.key(end)):
                pages, shared = [*pages, found], end
                break
        for start in range(most - most % block, -1, -block):
            chain = prefixes.key(start)[0]
            tails = self._checkpoints.get(chain, {})
            for end in sorted({start + prefixes.length_after((chain, x)) for x in tails}, reverse=True):
                if end > most or not (checkpoint := tails.get((key := prefixes.key(end))[1])):
                    continue
                if not self._has_landed(True, key):
                    is_coming = True
                elif end <= shared:
                    return Hit(end, tuple(pages[: -(-end // page)]), checkpoint, shared, is_coming)
                elif end <= reach and (last := self._page_of(key)):
                    return Hit(end, (*whole, last), checkpoint, shared, is_coming)
        return Hit(shared=shared, is_coming=is_coming)

    def _allocate_all(self, device: int, count: int, sources: list[Block]) -> list[Block] | None:
        """With `sources` pinned, if there is room."""
        self.pin(sources)
        tier = self._tiers[device][False]
        if len(tier.free) + tier.idle_pages < count:
            self.unpin(sources[::-1])
            return None
        return [block for _ in range(count) if (block := self.allocate(device))]

    def claim(self, hit: Hit, row: int, device: int, count: int) -> list[Block] | None:
        """`count` pages for a row that starts from `hit`. It shares those that are full and on its device."""
        shares = [
            x.place[:2] == (device, False) and (at + 1) * self.layout.page <= hit.length
            for at, x in enumerate(hit.entries)
        ]
        sources = [*hit.entries, *filter(None, [hit.checkpoint])]
        if (new := self._allocate_all(device, count - sum(shares), sources)) is None:
            return None
        pages, left = [], iter(new)
        for source, is_shared in zip(hit.entries, shares, strict=True):
            pages.append(source if is_shared else next(left))
            if not is_shared:
                self.copies.append((source.place, pages[-1].place))
                self._copying.append(source)
        if hit.checkpoint:
            self.copies.append((hit.checkpoint.place, row))
            self._copying.append(hit.checkpoint)
        return [*pages, *left]

    def land(self) -> None:
        """This step's copies and forward pass have been started, so whatever follows sees their results."""
        self.unpin(self._copying[::-1])
        self._copying, self.copies, self._unlanded = [], [], set()

    def forget(self) -> None:
        """No prefix is found any more. Running requests keep their pages."""
        checkpoints = (x for tails in self._checkpoints.values() for x in tails.values())
        self.pin(blocks := list(dict.fromkeys([*self._entries.values(), *checkpoints])))
        for block in blocks:
            block.keys.clear()
        self._entries, self._checkpoints = {}, {}
        self.unpin(blocks)

    def counts(self) -> dict[str, int]:
        """Pages by their use, over all devices."""
        free, cached = (
            sum(x) for x in zip(*((len(x.free), x.idle_pages) for x, _ in self._tiers), strict=True)
        )
        on_host = sum(host.size - len(host.free) for _, host in self._tiers)
        pinned = self.layout.pages * self.layout.devices - free - cached
        return {"free": free, "cached": cached, "pinned": pinned, "on_host": on_host}
