"""Turns values into messages and back, and keeps both sides' copies of a container alike.

A message is `[items, nodes, released]`. An item is a JSON scalar, or `[number]` for any other value. A node
defines a number, as `[tag, number, parts]`, and a container's node may add its contents. `["=", number,
contents]` fills a container that is already defined. Nodes are flat and in order, so neither depth nor cycles
need any recursion.

A negative number lasts for one message. Positive ones are remembered: the even ones are the tests', and the
odd ones the sample's. A container is *released*, or forgotten by both sides, once either side has no other
reference to it.
"""

from __future__ import annotations

import sys

from .values import CORE_KINDS, MAX_INTEGER_BITS, NOTHING, SCALARS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from .values import Kind

# This much looking for changes in each message is not counted as work, in items.
FREE_SCAN_COST = 4096

# Up to this many values are quicker to look at one by one than in bulk.
FEW_VALUES = 16

count_references = getattr(sys, "getrefcount", lambda _: 3)


class Codec:
    """A `Codec` holds what one side remembers of the values that have crossed."""

    def __init__(self, first_number: int) -> None:
        self.next_number = first_number
        self.objects: dict[int, Any] = {}
        # This is keyed by the `id` of each of those objects.
        self.numbers: dict[int, int] = {}
        # This has each container's kind, and a snapshot of what the other side's copy holds.
        self.containers: dict[int, tuple[Any, Any]] = {}
        self.scan_cost = 0
        # These objects have not been sent anywhere since they were constructed.
        self.untouched: set[int] = set()

    def describe(self, value: Any) -> tuple[Kind, Sequence[Any]]:
        """Returns the kind and the parts of a value whose class is not a core one."""
        raise NotImplementedError

    def find_kind(self, tag: str) -> Any:
        """Returns the kind that a node names."""
        raise NotImplementedError

    def is_own(self, number: int) -> bool:
        """Says whether this side gave out the number."""
        return number % 2 == self.next_number % 2

    def remember(self, value: Any, number: int) -> None:
        """Notes the number by which both sides know a value."""
        self.objects[number] = value
        self.numbers[id(value)] = number

    def release(self, number: int) -> None:
        """Forgets a container."""
        del self.containers[number]
        del self.numbers[id(self.objects.pop(number))]

    def release_all_unused(self) -> list[int] | None:
        """Releases all containers and returns their numbers, unless one is still in use or has changed."""
        for number, (kind, snapshot) in self.containers.items():
            if count_references(self.objects[number]) > 2 or not kind.is_unchanged(
                self.objects[number], snapshot
            ):
                return None
        released = list(self.containers)
        for number in released:
            self.release(number)
        return released

    def remember_lists(self, first_number: int, lists: Sequence[Any], contents: Sequence[Any]) -> None:
        """Numbers lists that have crossed without a number, and had these contents then."""
        for index, (value, items) in enumerate(zip(lists, contents)):
            self.remember(value, first_number + 2 * index)
            self.containers[first_number + 2 * index] = CORE_KINDS[list], list(items)

    def encode(self, values: Sequence[Any], must_release_all: bool = False) -> list[Any]:
        """Returns the message for some values, with every change to a container since the last message."""
        encoder = Encoder(self)
        released = []
        cost = 0
        for number in list(self.containers):
            kind, snapshot = self.containers[number]
            cost += kind.cost(snapshot)
            if not must_release_all and not kind.is_unchanged(self.objects[number], snapshot):
                encoder.unfilled.append((number, kind, kind.contents(self.objects[number])))
            elif must_release_all or count_references(self.objects[number]) == 2:
                self.release(number)
                released.append(number)
        self.scan_cost = 0 if must_release_all else self.scan_cost + max(cost - FREE_SCAN_COST, 0)
        items = encoder.items(values)
        return [items, encoder.finish(), released]

    def decode(self, message: Any) -> list[Any]:
        """Applies a message's changes, and returns its values. Raises if it makes no sense."""
        items, nodes, released = message
        for number in released:
            self.release(number)
        if not nodes and list not in map(type, items):
            return list(items)
        objects = self.objects
        passing: dict[int, Any] = {}
        filled = []

        def resolve(items: Any) -> list[Any]:
            if type(items) is not list:
                raise TypeError("a list was expected")
            if not items or list not in map(type, items):
                return items
            return [
                item if type(item) is not list else (passing if item[0] < 0 else objects)[item[0]]
                for item in items
            ]

        for tag, number, parts, *contents in nodes:
            if tag == "=":
                self.containers[number][0].fill(objects[number], resolve(parts))
                filled.append(number)
                continue
            kind = self.find_kind(tag)
            value = kind.build(self, *resolve(parts)) if kind.takes_peer else kind.build(*resolve(parts))
            if not kind.is_remembered:
                passing[number] = value
                continue
            if type(number) is not int or number < 0 or self.is_own(number) or number in objects:
                raise ValueError("a number is taken")
            self.remember(value, number)
            if kind.is_container:
                self.containers[number] = kind, ()
                filled.append(number)
                if contents:
                    kind.fill(value, resolve(contents[0]))
        for number in filled:
            kind = self.containers[number][0]
            self.containers[number] = kind, kind.snapshot(objects[number])
        return resolve(items)


def are_scalars(values: Sequence[Any]) -> bool:
    """Says whether JSON can carry all the values as they are. This is quick even for a long list."""
    if len(values) <= FEW_VALUES:
        for value in values:
            if type(value) is int:
                if value.bit_length() > MAX_INTEGER_BITS:
                    return False
            elif type(value) not in SCALARS:
                return False
        return True
    classes = set(map(type, values))
    if not classes <= SCALARS:
        return False
    if int not in classes:
        return True
    integers = values if len(classes) == 1 else [value for value in values if type(value) is int]
    return bool(max(-min(integers), max(integers)).bit_length() <= MAX_INTEGER_BITS)


class Encoder:
    """An `Encoder` writes the nodes of one message."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.nodes: list[list[Any]] = []
        # This has the number of each value that lasts for this message, and keeps its `id` from being reused.
        self.passing: dict[int, tuple[int, Any]] = {}
        self.unfilled: list[tuple[int, Any, Sequence[Any]]] = []

    def items(self, values: Sequence[Any]) -> Sequence[Any]:
        """Returns an item for each value, and writes the nodes that they need."""
        return values if are_scalars(values) else [self.item(value) for value in values]

    def item(self, value: Any) -> Any:
        """Returns the item for a value."""
        cls = type(value)
        if cls in SCALARS and (cls is not int or value.bit_length() <= MAX_INTEGER_BITS):
            return value
        key = id(value)
        numbers = self.codec.numbers
        if key not in numbers and key not in self.passing:
            kind = CORE_KINDS.get(cls)
            # A built-in container has no parts, and most tuples have none that need a node.
            if kind and are_scalars(parts := kind.split(value)):
                self.write_node(value, kind, parts)
            else:
                self.define(value)
        number = numbers.get(key) or self.passing[key][0]
        self.codec.untouched.discard(number)
        return [number]

    def is_defined(self, value: Any) -> bool:
        """Says whether the value has a number."""
        return id(value) in self.codec.numbers or id(value) in self.passing

    def define(self, root: Any) -> None:
        """Writes the nodes for a value, after those for its parts."""
        stack = [root]
        waiting: dict[int, tuple[Kind, Sequence[Any]]] = {}
        while stack:
            value = stack[-1]
            if id(value) in waiting:
                ready, parts = waiting.pop(id(value))
                self.write_node(value, ready, self.items(parts))
            elif not self.is_defined(value):
                kind = CORE_KINDS.get(type(value))
                kind, parts = (kind, kind.split(value)) if kind else self.codec.describe(value)
                missing = [part for part in parts if type(part) not in SCALARS and not self.is_defined(part)]
                if any(part is value or id(part) in waiting for part in missing):
                    # Only a chain of exceptions can lead back to itself with no container on the way.
                    self.write_node(value, NOTHING, ())
                elif missing:
                    waiting[id(value)] = kind, parts
                    stack += missing
                    continue
                else:
                    self.write_node(value, kind, self.items(parts))
            stack.pop()

    def write_node(self, value: Any, kind: Any, items: Sequence[Any]) -> None:
        """Writes the node for a value, given the items for its parts."""
        if not kind.is_remembered:
            number = -len(self.passing) - 1
            self.passing[id(value)] = number, value
        else:
            number = self.codec.next_number
            self.codec.next_number += 2
            self.codec.remember(value, number)
        self.nodes.append([kind.tag, number, items])
        if kind.is_container:
            contents = kind.contents(value)
            if are_scalars(contents):
                self.nodes[-1].append(contents)
                self.codec.containers[number] = kind, kind.snapshot(value)
            else:
                self.unfilled.append((number, kind, contents))

    def finish(self) -> list[list[Any]]:
        """Returns all the nodes, with those that fill containers last."""
        # A record must be whole before a set or a dictionary hashes it.
        of_records: list[list[Any]] = []
        of_others: list[list[Any]] = []
        # The list grows as containers are found inside others.
        for number, kind, contents in self.unfilled:
            self.codec.containers[number] = kind, kind.snapshot(self.codec.objects[number])
            (of_records if kind.tag == "record" else of_others).append(["=", number, self.items(contents)])
        return self.nodes + of_records + of_others
