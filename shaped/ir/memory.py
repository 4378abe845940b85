"""Buffers, and the pool that reuses their memory."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from shaped.errors import OutOfMemory

_SMALLEST_BLOCK = 64
_IDLE_ALLOWANCE = 256 << 20


class Block(NamedTuple):
    """Memory from a device: a flat array of bytes that owns it, and its address."""

    array: Any
    address: int


class Shelf(list[Block]):
    """The idle blocks of one size, and how many of that size there are in all."""

    def __init__(self) -> None:
        self.blocks = 0
        self.lock = threading.RLock()

    def count_blocks(self, change: int) -> None:
        """Note that blocks were reserved, or given up."""
        with self.lock:
            self.blocks += change


class Buffer:
    """A place in a block. The block is reused when its buffer and all views of it are gone."""

    __slots__ = ("__weakref__", "address", "block", "home", "owner")

    def __init__(self, block: Block, address: int, owner: "Buffer | None" = None) -> None:
        self.block = block
        self.address = address
        self.owner = owner
        self.home: Shelf | None = None

    def __del__(self) -> None:
        if self.home is not None:
            self.home.append(self.block)

    @property
    def offset(self) -> int:
        """How many bytes into `block.array` this is."""
        return self.address - self.block.address

    def at(self, offset: int) -> "Buffer":
        """The place `offset` bytes further on."""
        return Buffer(self.block, self.address + offset, self.owner or self) if offset else self

    def disown(self) -> None:
        """Never reuse or overwrite this block: code outside the library is about to see it."""
        root = self.owner or self
        if isinstance(root, Alias):
            root.source.disown()
        shelf, root.home = root.home, None
        if shelf is not None:
            shelf.count_blocks(-1)


class Alias(Buffer):
    """The memory of `source`, under an identity of its own, by which an observer can know it."""

    __slots__ = ("source",)

    def __init__(self, source: Buffer) -> None:
        super().__init__(source.block, source.address)
        self.source = source


def unaliased(buffer: Buffer) -> Buffer:
    """The buffer that an alias stands for."""
    while isinstance(buffer, Alias):
        buffer = buffer.source
    return buffer


class Pool:
    """Keeps freed blocks by size, since fresh memory costs page faults or a driver call.

    Taking and returning a block are single list operations, so they need no lock. Only a miss
    does any accounting.
    """

    def __init__(self, reserve: Callable[[int], Block], limit: int | None = None) -> None:
        """`reserve` gets a block from the device, or raises `MemoryError`."""
        self.limit = limit
        self._reserve = reserve
        self._shelves: dict[int, Shelf] = {}
        self._lock = threading.RLock()

    @property
    def _reserved(self) -> int:
        return sum(size * shelf.blocks for size, shelf in list(self._shelves.items()))

    @property
    def in_use(self) -> int:
        """The bytes that live buffers hold."""
        return self._reserved - self.idle

    @property
    def idle(self) -> int:
        """The bytes that are kept for reuse."""
        return sum(size * len(shelf) for size, shelf in list(self._shelves.items()))

    def allocate(self, nbytes: int) -> Buffer:
        """A buffer of at least `nbytes`, with any contents."""
        return self.allocator(nbytes)()

    def allocator(self, nbytes: int) -> Callable[[], Buffer]:
        """`allocate` for one size, with all that can be worked out beforehand."""
        size = _block_size(nbytes)
        shelf = self._shelves.setdefault(size, Shelf())
        new = Buffer.__new__

        def allocate() -> Buffer:
            try:
                block = shelf.pop()
            except IndexError:
                block = None
            # Outside the handler, or an OutOfMemory would keep every caller's tensors alive.
            block = block or self._grow(size)
            buffer = new(Buffer)
            buffer.home = shelf
            buffer.block = block
            buffer.address = block.address
            buffer.owner = None
            return buffer

        return allocate

    def release(self) -> None:
        """Give every idle block back to the device."""
        with self._lock:
            for shelf in list(self._shelves.values()):
                while _drop_one(shelf):
                    shelf.count_blocks(-1)

    def _grow(self, size: int) -> Block:
        with self._lock:
            over_limit = self.limit is not None and self._reserved + size > self.limit
            if over_limit or self.idle > max(_IDLE_ALLOWANCE, 2 * self.in_use):
                self.release()
            if self.limit is not None and self._reserved + size > self.limit:
                raise self._exhausted(size, f"the limit is {self.limit:,}")
            block = self._try_reserve(size)
            if block is None:
                self.release()
                block = self._try_reserve(size)
            if block is None:
                raise self._exhausted(size, "the device has no more")
            self._shelves[size].count_blocks(1)
            return block

    def _try_reserve(self, size: int) -> Block | None:
        try:
            return self._reserve(size)
        except MemoryError:
            return None

    def _exhausted(self, size: int, cause: str) -> OutOfMemory:
        return OutOfMemory(
            f"cannot allocate {size:,} bytes: {self.in_use:,} are in use, and {cause}"
        )


def _drop_one(shelf: list[Block]) -> bool:
    try:
        shelf.pop()
    except IndexError:
        return False
    return True


def _block_size(nbytes: int) -> int:
    """`nbytes`, rounded up by at most a sixteenth, so that near sizes share their blocks."""
    step = max(_SMALLEST_BLOCK, 1 << max(nbytes.bit_length() - 5, 0))
    return max(_SMALLEST_BLOCK, -(-nbytes // step) * step)
