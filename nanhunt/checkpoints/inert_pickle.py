"""A pickle reader that imports nothing and calls nothing.

Each class becomes a `Global` and each call an `Instance`, which only hold what the pickle said.
The standard unpickler could be told to do the same, but a few crafted bytes make it allocate
gigabytes or overflow the C stack.
"""

import codecs
import io
import struct
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from nanhunt.checkpoints import limits
from nanhunt.tensors.sources import Damaged, Source, Window

_LAZY_BYTES = 4096
_SCALARS = (str, int, float, bool, bytes, type(None))


class Global(NamedTuple):
    module: str
    name: str


class Blob(NamedTuple):
    """Bytes that were left in the file."""

    source: Source
    offset: int
    size: int


class Instance:
    __slots__ = ("args", "entries", "items", "kind", "state")

    def __init__(self, kind: Any, args: Any) -> None:
        self.kind, self.args = kind, args
        self.state: Any = None
        self.entries: dict[Any, Any] | None = None
        self.items: list[Any] | None = None

    @property
    def name(self) -> str:
        return self.kind.name if isinstance(self.kind, Global) else ""

    @property
    def fields(self) -> dict[Any, Any]:
        """Attributes, whether they were kept in `__dict__` or in slots."""
        halves = self.state if type(self.state) is tuple and len(self.state) == 2 else [self.state]
        found = [half for half in map(as_mapping, halves) if half is not None]
        return found[0] if len(found) == 1 else {k: v for half in found for k, v in half.items()}


def as_mapping(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Instance):
        return value.entries
    return value if isinstance(value, dict) else None


def load(
    source: Source, start: int = 0, persistent: Callable[[Any], Any] = lambda key: None
) -> tuple[Any, int]:
    """The pickle at `start`, and where it ends."""
    with io.BufferedReader(Window(source, 0, source.size), 2**16) as stream:
        stream.seek(start)
        try:
            return _Machine(source, stream, persistent).run(), stream.tell()
        except (LookupError, ValueError, TypeError, AttributeError, struct.error):
            cause = "is truncated" if stream.tell() >= source.size else "is corrupt"
            raise Damaged(f"{cause}: its pickle breaks off at byte {stream.tell():,}") from None


def _key(value: Any) -> Any:
    """Hashing a deeply nested tuple would overflow the stack, so such keys go by identity."""
    if type(value) in _SCALARS or isinstance(value, Instance | Global):
        return value
    if type(value) is tuple and len(value) < 64 and all(type(part) in _SCALARS for part in value):
        return value
    return Instance(None, (value,))


_NUMBERS = {
    code: struct.Struct(layout)
    for code, layout in {b"K": "B", b"M": "<H", b"J": "<i", b"G": ">d"}.items()
}
_TEXT_WIDTHS = {b"X": 4, b"\x8c": 1, b"\x8d": 8}
_BYTES_WIDTHS = {b"B": 4, b"C": 1, b"\x8e": 8, b"\x96": 8}
_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
_TUPLE_SIZES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
_EMPTY: dict[bytes, Callable[[], Any]] = {b"}": dict, b"]": list, b"\x8f": list}


class _Machine:
    def __init__(self, source: Source, stream: IO[bytes], persistent: Callable[[Any], Any]) -> None:
        self.source, self.stream, self.persistent = source, stream, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: list[Any] = []
        self.scattered_memo: dict[int, Any] = {}
        self.held_bytes = self.containers = 0

    def run(self) -> Any:
        read, stack, memo = self.stream.read, self.stack, self.memo
        push, number = stack.append, int.from_bytes
        for _ in range(limits.PICKLE_OPERATIONS // 1000):
            limits.check(len(stack) + len(self.marks), limits.PICKLE_STACK, "unfinished items")
            objects = max(len(memo) + len(self.scattered_memo), self.containers)
            limits.check(objects, limits.PICKLE_OBJECTS, "pickled objects")
            for _ in range(1000):
                code = read(1)
                if code == b"r" or code == b"q":
                    self._remember(number(read(4 if code == b"r" else 1), "little"))
                elif code == b"h" or code == b"j":
                    push(self._recall(number(read(4 if code == b"j" else 1), "little")))
                elif code in _NUMBERS:
                    layout = _NUMBERS[code]
                    push(layout.unpack(read(layout.size))[0])
                elif code == b"(":
                    self.marks.append(len(stack))
                elif code == b"t":
                    self.containers += 1
                    push(tuple(self._marked()))
                elif code in _TEXT_WIDTHS:
                    push(self._counted(_TEXT_WIDTHS[code]).decode("utf-8", "surrogatepass"))
                elif code in _CONSTANTS:
                    push(_CONSTANTS[code])
                elif code in _TUPLE_SIZES:
                    self.containers += 1
                    size = _TUPLE_SIZES[code]
                    stack[-size:] = [tuple(stack[-size:])]
                elif code == b"R" or code == b"\x81":
                    self.containers += 1
                    args = stack.pop()
                    stack[-1] = _call(stack[-1], args)
                elif code == b"Q":
                    stack[-1] = self.persistent(stack[-1])
                elif code == b".":
                    return stack.pop()
                else:
                    self._rarer(code)
        raise limits.TooLarge(
            f"is past nanhunt's limit of {limits.PICKLE_OPERATIONS:,} pickle operations"
        )

    def _rarer(self, code: bytes) -> None:
        stack, push = self.stack, self.stack.append
        self.containers += code in b"}]\x8f\x91\x92ldoi"
        match code:
            case b"\x94":
                self._remember(len(self.memo) + len(self.scattered_memo))
            case b"}" | b"]" | b"\x8f":
                push(_EMPTY[code]())
            case b"s" | b"u":
                pairs = self._marked() if code == b"u" else [stack.pop(-2), stack.pop()]
                _set_items(stack[-1], pairs)
            case b"a" | b"e" | b"\x90":
                items = [stack.pop()] if code == b"a" else self._marked()
                _extend(stack[-1], items)
            case b"b":
                state = stack.pop()
                stack[-1].state = state
            case b"c":
                push(Global(self._line(), self._line()))
            case b"\x93":
                module, name = stack.pop(-2), stack.pop()
                if type(module) is not str or type(name) is not str:
                    raise ValueError
                push(Global(module, name))
            case b"B" | b"C" | b"\x8e" | b"\x96":
                push(self._bytes(_BYTES_WIDTHS[code]))
            case b"\x8a" | b"\x8b":
                digits = self._counted(1 if code == b"\x8a" else 4)
                push(int.from_bytes(digits, "little", signed=True))
            case b"U" | b"T":
                push(self._counted(1 if code == b"U" else 4).decode("latin-1"))
            case b"\x92":
                keywords, args = stack.pop(), stack.pop()
                stack[-1] = Instance(stack[-1], (*args, keywords))
            case b"l" | b"\x91":
                push(self._marked())
            case b"d":
                pairs = self._marked()
                push({})
                _set_items(stack[-1], pairs)
            case b"o":
                kind, *args = self._marked()
                push(Instance(kind, tuple(args)))
            case b"i":
                push(Instance(Global(self._line(), self._line()), tuple(self._marked())))
            case b"\x80" | b"\x95":
                self.stream.read(1 if code == b"\x80" else 8)
            case b"0" if not self.marks or self.marks[-1] < len(stack):
                stack.pop()
            case b"0" | b"1":
                self._marked()
            case b"2":
                push(stack[-1])
            case b"\x98":
                pass
            case _:
                self._textual(code)

    def _textual(self, code: bytes) -> None:
        """Protocol 0, which spells everything out."""
        push = self.stack.append
        match code:
            case b"I" | b"L":
                push(int(self._line().removesuffix("L")))
            case b"F":
                push(float(self._line()))
            case b"V":
                push(codecs.decode(self._line().encode("latin-1"), "raw-unicode-escape"))
            case b"S":
                push(self._line()[1:-1])
            case b"p":
                self._remember(int(self._line()))
            case b"g":
                push(self._recall(int(self._line())))
            case _:
                raise ValueError

    def _remember(self, index: int) -> None:
        if index == len(self.memo):
            self.memo.append(self.stack[-1])
        elif 0 <= index < len(self.memo):
            self.memo[index] = self.stack[-1]
        else:
            self.scattered_memo[index] = self.stack[-1]

    def _recall(self, index: int) -> Any:
        return self.memo[index] if index < len(self.memo) else self.scattered_memo[index]

    def _marked(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _line(self) -> str:
        line = self.stream.readline(2**20)
        if not line.endswith(b"\n"):
            raise ValueError
        return line[:-1].decode("latin-1")

    def _length(self, width: int) -> int:
        size = int.from_bytes(self.stream.read(width), "little")
        if size > _LAZY_BYTES and size > self.source.size - self.stream.tell():
            raise Damaged("is truncated: its pickle claims more bytes than there are")
        return size

    def _held(self, size: int) -> bytes:
        self.held_bytes += size
        limits.check(self.held_bytes, limits.PICKLE_BYTES, "bytes of pickled text")
        return self.stream.read(size)

    def _counted(self, width: int) -> bytes:
        return self._held(self._length(width))

    def _bytes(self, width: int) -> bytes | Blob:
        size = self._length(width)
        if size <= _LAZY_BYTES:
            return self._held(size)
        return Blob(self.source, self.stream.seek(size, 1) - size, size)


def _call(kind: Any, args: Any) -> Any:
    if type(args) is not tuple:
        raise ValueError
    made = Instance(kind, args)
    if made.name == "OrderedDict" and args and isinstance(args[0], list):  # as Python 2 wrote it
        _set_items(made, [part for key, value in args[0] for part in (key, value)])
        made.args = ()
    return made


def _set_items(target: Any, pairs: list[Any]) -> None:
    if isinstance(target, Instance) and target.entries is None:
        target.entries = {}
    entries = as_mapping(target)
    if entries is None:
        raise ValueError
    entries.update(zip(map(_key, pairs[::2]), pairs[1::2], strict=True))


def _extend(target: Any, items: list[Any]) -> None:
    if isinstance(target, Instance):
        target.items = target = target.items or []
    target.extend(items)
