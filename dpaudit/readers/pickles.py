"""A pickle as plain data. The calls that it asks for are written down, and never made.

Python's unpickler is not used, so no name in a file is imported, called or given attributes.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
}


@dataclass(frozen=True)
class GlobalName:
    """A class or a function, as `module.name`."""

    text: str


@dataclass(eq=False)
class PersistentId:
    """Something that is stored outside the pickle, as a tensor's bytes are."""

    label: Any


@dataclass(eq=False, repr=False)
class Object:
    """What `maker(*arguments)` would be, once given its `state`, `items` and `elements`."""

    maker: Any
    arguments: Any = ()
    state: Any = None
    items: list[tuple[Any, Any]] = field(default_factory=list)
    elements: list[Any] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.maker.text if isinstance(self.maker, GlobalName) else ""

    def get(self, key: str) -> Any:
        return next((v for k, v in self.items if isinstance(k, str) and k == key), None)


def parse(file: Any) -> tuple[Any, list[PersistentId]]:
    """The next pickle in `file`, and its references. Dicts, lists and sets become `Object`s."""
    machine = _Machine()
    for code, argument, _ in pickletools.genops(file):
        machine.step(code.name, argument)
    return machine.stack.pop(), machine.references


def as_bytes(value: Any) -> bytes:
    """The bytes that `value` stands for. Before protocol 3 they are written as text to encode."""
    if isinstance(value, Object):
        value = value.arguments[0] if value.arguments else b""
    if isinstance(value, str):
        return value.encode("latin-1")
    if not isinstance(value, bytes | bytearray):
        raise ValueError("an array has no bytes")
    return bytes(value)


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.references: list[PersistentId] = []

    def step(self, code: str, argument: Any) -> None:
        match code:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                self.marks.append(len(self.stack))
            case "POP":
                (self.marks if self.marks[-1:] == [len(self.stack)] else self.stack).pop()
            case "POP_MARK":
                self._marked()
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._last(1) if code == "APPEND" else self._marked()
                self._top().elements += values
            case "SETITEM" | "SETITEMS":
                values = self._last(2) if code == "SETITEM" else self._marked()
                self._top().items += _pairs(values)
            case "BUILD":
                state = self.stack.pop()
                self._top().state = state
            case _:
                self.stack.append(self._value(code, argument))

    def _value(self, code: str, argument: Any) -> Any:
        match code:
            case _ if code in _LITERALS:
                return argument
            case _ if code in _CONSTANTS:
                return _CONSTANTS[code]
            case _ if code in _TUPLES:
                return tuple(self._last(_TUPLES[code]))
            case "TUPLE":
                return tuple(self._marked())
            case "GET" | "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "DUP":
                return self.stack[-1]
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET" | "NEXT_BUFFER":
                return Object(None)
            case "LIST" | "FROZENSET":
                return Object(None, elements=self._marked())
            case "DICT":
                return Object(None, items=_pairs(self._marked()))
            case "GLOBAL" | "EXT1" | "EXT2" | "EXT4":
                return GlobalName(str(argument).replace(" ", "."))
            case "STACK_GLOBAL":
                return GlobalName(".".join(self._last(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return Object(*self._last(3 if code == "NEWOBJ_EX" else 2)[:2])
            case "INST":
                return Object(GlobalName(argument.replace(" ", ".")), tuple(self._marked()))
            case "OBJ":
                maker, *arguments = self._marked()
                return Object(maker, tuple(arguments))
            case "PERSID" | "BINPERSID":
                self.references.append(PersistentId(argument or self.stack.pop()))
                return self.references[-1]
        raise ValueError(f"its pickle has the unknown instruction {code}")

    def _top(self) -> Object:
        if not isinstance(self.stack[-1], Object):
            raise ValueError("its pickle changes something that is not an object")
        return self.stack[-1]

    def _last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        return self._last(len(self.stack) - self.marks.pop())


def _pairs(values: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(values[::2], values[1::2], strict=True))
