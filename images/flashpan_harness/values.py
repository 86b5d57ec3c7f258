"""The kinds of value that cross the link as data, beginning with the built-in ones.

A kind splits a value into parts, and builds a value from parts. The parts come from the other side, so
`build` and `fill` only ever pass them to fixed constructors. They use the base class's own methods, so a
subclass crosses as its plain content.
"""

from __future__ import annotations

from operator import is_

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

# JSON carries these by itself, except for integers beyond the limit, which Python may refuse to write in
# decimal.
SCALARS = frozenset((type(None), bool, int, float, str))
MAX_INTEGER_BITS = 256

# Looking for changes in a container costs about as much as this many of its items do.
CONTAINER_COST = 64

KINDS: dict[str, Kind] = {}
# A class is known here by its module and name, so that nothing must be imported to recognise it.
KINDS_OF_CLASSES: dict[str, Kind] = {}


class Kind:
    """A `Kind` is a kind of immutable value."""

    # Whether both sides remember the value by a number, so that it keeps its identity.
    is_remembered = False
    is_container = False
    # Whether `build` takes the peer before the parts.
    takes_peer = False

    def __init__(self, tag: str, split: Any, build: Callable[..., Any], classes: str = "") -> None:
        self.tag = tag
        self.split = split
        self.build = build
        KINDS[tag] = self
        KINDS_OF_CLASSES.update(dict.fromkeys(classes.split(), self))


class PeerKind(Kind):
    """A `PeerKind` is a kind of value that cannot be built without the peer."""

    takes_peer = True


class Reference(PeerKind):
    """A `Reference` is a kind of object that stays with its owner. The other side builds a stand-in, once."""

    is_remembered = True


class Container(Kind):
    """A `Container` is a kind of mutable value. Each side has a copy, and each change is sent to the other.

    `split` and `build` deal with an empty container, so that its contents can refer to it.
    """

    is_remembered = True
    is_container = True

    def __init__(
        self,
        tag: str,
        build: Callable[..., Any],
        contents: Callable[[Any], Sequence[Any]],
        fill: Callable[[Any, list[Any]], object],
        classes: str = "",
        split: Callable[[Any], Sequence[Any]] = lambda _: (),
    ) -> None:
        super().__init__(tag, split, build, classes)
        self.contents = contents
        self.fill = fill

    def snapshot(self, value: Any) -> Any:
        """Returns what `is_unchanged` later compares the value with."""
        return self.contents(value)

    def is_unchanged(self, value: Any, snapshot: Any) -> bool:
        """Says whether the value has the very same items as before.

        To `==`, 1 and `True` would be the same.
        """
        contents = self.contents(value)
        return len(contents) == len(snapshot) and all(map(is_, contents, snapshot))

    def cost(self, snapshot: Any) -> int:
        """Returns how much work `is_unchanged` is, in items."""
        return CONTAINER_COST + len(snapshot)


class Buffer(Container):
    """A `Buffer` is a container whose contents are made anew each time, and end with its bytes."""

    def is_unchanged(self, value: Any, snapshot: Any) -> bool:
        """Says whether the value has the same bytes as before."""
        return bool(self.contents(value) == snapshot)

    def cost(self, snapshot: Any) -> int:
        """Returns how much work `is_unchanged` is, in items."""
        return CONTAINER_COST + len(snapshot[-1]) // 64


def class_path(cls: type) -> str:
    """Returns the name by which `KINDS_OF_CLASSES` would know a class."""
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__qualname__}"


def pairs(items: Sequence[Any]) -> Any:
    """Returns the keys and values of a mapping that crossed as all its keys, and then all its values."""
    half = len(items) // 2
    return zip(items[:half], items[half:])


def dict_contents(value: Any) -> list[Any]:
    """Returns all the keys of a dictionary, and then all its values."""
    return [*dict.keys(value), *dict.values(value)]


def fill_dict(value: Any, items: Sequence[Any]) -> None:
    """Replaces the contents of a dictionary."""
    dict.clear(value)
    dict.update(value, pairs(items))


def fill_set(value: Any, items: list[Any]) -> None:
    """Replaces the contents of a set."""
    set.clear(value)
    set.update(value, items)


def fill_list(value: Any, items: list[Any]) -> None:
    """Replaces the contents of a list."""
    list.__setitem__(value, slice(None), items)


def from_bytes(value: Any) -> tuple[str]:
    """Splits anything that holds bytes."""
    return (memoryview(value).hex(),)


CORE_KINDS: dict[type, Kind] = {
    list: Container("list", list, list.copy, fill_list, "builtins.list"),
    dict: Container("dict", dict, dict_contents, fill_dict, "builtins.dict"),
    set: Container("set", set, lambda value: [*set.__iter__(value)], fill_set, "builtins.set"),
    tuple: Kind("tuple", lambda value: [*tuple.__iter__(value)], lambda *items: items, "builtins.tuple"),
    frozenset: Kind(
        "frozenset",
        lambda value: [*frozenset.__iter__(value)],
        lambda *items: frozenset(items),
        "builtins.frozenset",
    ),
    int: Kind("int", lambda value: (int.__format__(value, "x"),), lambda text: int(text, 16), "builtins.int"),
    complex: Kind("complex", lambda value: (value.real, value.imag), complex, "builtins.complex"),
    bytes: Kind("bytes", from_bytes, bytes.fromhex, "builtins.bytes"),
    range: Kind("range", lambda value: (value.start, value.stop, value.step), range, "builtins.range"),
}
NOTHING = Kind("none", None, lambda: None)
