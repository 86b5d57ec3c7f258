"""Stand-ins for the other side's classes, and for their instances.

A *mirror* is a local class with the name, the bases and the special methods of one on the other side. Handles
are its instances, so `isinstance`, `callable` and `len` work as usual. `operators` has the special methods
that need care.
"""

from __future__ import annotations

import abc
import builtins
import sys
import types

from . import operators
from .exceptions import admit_class
from .handles import JUDGING_METHODS, Handle, Origin, ask, call, check_attribute, is_handle, new_handle
from .values import KINDS_OF_CLASSES, Reference, class_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from .values import Kind

HEAP_TYPE = 1 << 9

# An iterator is read one item at a time for this many items, and then in growing batches of up to this size.
LAZY_ITEMS = 256
MAX_BATCH = 4096

# A handle may claim these built-in classes as its `__class__`. Those of data are open to the classes that
# tests name.
CLAIMABLE_BUILTINS = {
    cls.__name__: cls
    for cls in (
        types.GeneratorType,
        types.AsyncGeneratorType,
        map,
        zip,
        filter,
        enumerate,
        reversed,
        property,
    )
}
# These libraries trust any object that claims one of their classes, or run tests.
UNCLAIMABLE_MODULES = (
    "unittest",
    "_pytest",
    "pytest",
    "pluggy",
    "numpy",
    "pandas",
    "flashpan_harness",
    "__main__",
)


def forward(name: str) -> Any:
    """Returns a special method that only asks the other side."""
    return lambda self, *arguments: ask(self, "special", name, *arguments)


def take_next(self: Any) -> Any:
    """Returns an iterator's next item."""
    origin = self._flashpan
    try:
        return next_item(self, origin)
    except StopIteration:
        if origin.items_taken < origin.items_owed:
            raise TypeError(operators.TOO_FEW_ITEMS) from None
        raise


def next_item(self: Any, origin: Origin) -> Any:
    """Returns an iterator's next item, and reads ahead."""
    if not origin.prefetched:
        if error := origin.deferred_error:
            origin.deferred_error = None
            raise error
        count = 1 if origin.items_taken < LAZY_ITEMS else min(origin.items_taken // 4, MAX_BATCH)
        error, *items = ask(self, "next", count)
        if error is not None and origin.peer.is_tests:
            error = origin.peer.admit_error(error, may_stop_iteration=True)
        origin.deferred_error = error
        origin.prefetched = items[::-1]
    origin.items_taken += 1
    return origin.prefetched.pop()


def leave(self: Any, cls: Any, error: Any, _traceback: object) -> bool:
    """Leaves a `with` block. The sample's context manager may not swallow a failure of the tests."""
    suppresses = ask(self, "special", "__exit__", cls, error, None)
    return may_suppress(self, error) and bool(suppresses)


async def leave_asynchronously(self: Any, cls: Any, error: Any, _traceback: object) -> bool:
    """Leaves an `async with` block."""
    suppresses = await ask(self, "special", "__aexit__", cls, error, None)
    return may_suppress(self, error) and bool(suppresses)


def may_suppress(manager: Any, error: BaseException | None) -> bool:
    """Says whether a context manager's word is taken that an error is dealt with."""
    peer = manager._flashpan.peer
    return error is not None and (not peer.is_tests or peer.plan.may_suppress(error))


def wait(self: Any) -> Any:
    """Awaits the object."""
    from .coroutines import wait_for

    return wait_for(self._flashpan.peer, self).__await__()


def to_array(self: Any, dtype: Any = None, **_: object) -> Any:
    """Returns the object as numpy's array."""
    return sys.modules["numpy"].asarray(operators.measure(self, "__array__"), dtype)


def hash_handle(self: Any) -> int:
    """Returns the hash that came with the handle, since a set may need it while no question can be asked."""
    key = self._flashpan.hash_key
    return key if type(key) is int else hash(key)


SPECIAL_METHODS: dict[str, Any] = {
    **{
        f"__{name}__": forward(f"__{name}__")
        for name in """reversed setitem delitem str repr format bytes fspath enter aenter aiter
        anext dir get set delete set_name""".split()
    },
    **operators.METHODS,
    "__call__": call,
    "__next__": take_next,
    "__exit__": leave,
    "__aexit__": leave_asynchronously,
    "__await__": wait,
    "__array__": to_array,
    "__hash__": hash_handle,
}


def are_named(*values: Any) -> bool:
    """Says whether all the values are objects of classes whose operators the tests may be testing."""
    return all(is_handle(value) and operators.has_operators_under_test(value) for value in values)


class BoundMethod:
    """A `BoundMethod` is a handle's method.

    It is called in one round trip, where getting it first would take two.
    """

    __slots__ = ("__self__", "__name__")

    def __init__(self, handle: Any, name: str) -> None:
        self.__self__ = handle
        self.__name__ = name

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        # Between objects of the classes under test, as in `a.union(b).issuperset(a)`, no data is judged.
        if self.__name__ in JUDGING_METHODS and (keywords or not are_named(self.__self__, *arguments)):
            check_attribute(self.__self__._flashpan, self.__name__)
        return ask(
            self.__self__, "method", self.__name__, tuple(keywords) or None, *arguments, *keywords.values()
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(ask(self.__self__, "getattr", self.__name__), name)

    def __eq__(self, other: Any) -> bool:
        return (
            type(other) is BoundMethod and other.__self__ is self.__self__ and other.__name__ == self.__name__
        )

    def __hash__(self) -> int:
        return hash((id(self.__self__), self.__name__))


class Member:
    """A `Member` of a mirror stands for a method, or for an attribute that a local base class has too."""

    def __init__(self, name: str, is_method: bool) -> None:
        self.name = name
        self.is_method = is_method
        self.original: Any = None

    def __get__(self, handle: Any, mirror: Any) -> Any:
        if handle is None:
            return Mirror.__getattr__(mirror, self.name)
        if not (self.is_method and self.name in JUDGING_METHODS):
            check_attribute(handle._flashpan, self.name)
        return BoundMethod(handle, self.name) if self.is_method else ask(handle, "getattr", self.name)


class Documentation:
    """This is the `__doc__` of a mirror. An instance, such as a function's wrapper, may have its own."""

    def __init__(self, text: str | None) -> None:
        self.text = text

    def __get__(self, handle: Any, _mirror: object) -> Any:
        return self.text if handle is None else ask(handle, "getattr", "__doc__")


class Mirror(type):
    """This is the class of mirrors. It forwards what is done to a class itself."""

    _flashpan_is_mirror = True
    _flashpan_peer: Any

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any], **keywords: Any) -> Any:
        """Makes a subclass that is written on this side.

        Its instances live on the other, and call its methods here.
        """
        mirrored = [base for base in bases if type(base) is Mirror]
        peer = mirrored[0]._flashpan_peer
        own = {key: value for key, value in members.items() if key not in ("__classcell__", "__qualname__")}
        remote_bases = tuple(base for base in bases if base is not object)
        number = peer.ask("subclass", name, remote_bases, tuple(own.items()), tuple(keywords.items()))
        # `super()` looks in the classes themselves, so one goes between that has the base's methods.
        names = {*own, *mirrored[0]._flashpan_methods, "__init__"}
        inherited = {key: calling_base(mirrored[0], key) for key in names if is_overridable(key)}
        between = type.__new__(
            cls, name, bases, {**inherited, "__slots__": (), "__hash__": mirrored[0].__hash__}
        )
        # The object's own attributes must come before the class's, so only the other side has the class's
        # data.
        local = {key: value for key, value in members.items() if key[:2] == "__" or hasattr(value, "__get__")}
        subclass = type.__new__(cls, name, (between,), {**local, "__slots__": ()})
        peer.adopt(subclass, number)
        return subclass

    def __init__(cls, *_: object, **_keywords: object) -> None:
        pass

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        peer = cls._flashpan_peer
        instance = peer.ask("call", cls, tuple(keywords) or None, *arguments, *keywords.values())
        if type(instance) is cls and is_handle(instance) and operators.is_named(instance):
            instance._flashpan.is_constructed = True
            instance._flashpan.had_arguments = bool(arguments or keywords)
            instance._flashpan.construction = (cls, arguments, keywords) if arguments or keywords else None
            peer.untouched.add(peer.numbers[id(instance)])
        return instance

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_flashpan"):
            raise AttributeError(name)
        check_attribute(Origin(cls._flashpan_peer), name)
        return cls._flashpan_peer.ask("getattr", cls, name)

    def __setattr__(cls, name: str, value: object) -> None:
        # `mock.patch` takes a method from the mirror's `__dict__`, and later assigns that to undo itself.
        member = vars(cls).get(name)
        if type(member) is Member and member.original is None:
            member.original = getattr(cls, name)
        cls._flashpan_peer.ask("setattr", cls, name, value.original if type(value) is Member else value)

    def __delattr__(cls, name: str) -> None:
        cls._flashpan_peer.ask("delattr", cls, name)

    def __getitem__(cls, key: object) -> Any:
        return cls._flashpan_peer.ask("subscript", cls, key)

    def __iter__(cls) -> Any:
        return iter(cls._flashpan_peer.ask("special", cls, "__iter__"))

    def __len__(cls) -> int:
        return cls._flashpan_peer.ask("special", cls, "__len__")  # type: ignore[no-any-return]

    def __bool__(cls) -> bool:
        return True


def has_plain_instances(cls: Any) -> bool:
    """Says whether a class's instances are nothing but their attributes."""
    return cls.__new__ is object.__new__


def is_overridable(name: str) -> bool:
    """Says whether a method of this name can be called on a base class."""
    return name == "__init__" or name[:2] != "__"


def calling_base(base: Any, name: str) -> Any:
    """Returns a method that calls a mirrored class's own."""
    return lambda self, /, *arguments, **keywords: base._flashpan_peer.ask(
        "inherited", base, self, name, tuple(keywords) or None, *arguments, *keywords.values()
    )


def dataclass_fields(names: Sequence[str]) -> dict[str, Any]:
    """Returns what `dataclasses` looks for in a data class with these fields."""
    dataclasses: Any = __import__("dataclasses")
    fields = {name: dataclasses.field() for name in names}
    for name, field in fields.items():
        field.name = name
        field._field_type = dataclasses._FIELD
    return fields


def find_local_class(peer: Any, module: str, name: str) -> Any:
    """Returns a library's class, if that is loaded on this side and the other may lay claim to it."""
    from .objects import find_loaded

    if module == "builtins":
        return CLAIMABLE_BUILTINS.get(name)
    cls = find_loaded(module, name)
    if not issubclass(type(cls), type) or type(cls) is Mirror or class_path(cls) in KINDS_OF_CLASSES:
        return None
    modules = [str(base.__module__) for base in cls.__mro__]
    if issubclass(cls, BaseException):
        # Libraries of arrays have ordinary exceptions. pytest's own claim to be built in.
        modules = [name for name in modules if not name.startswith(("numpy", "pandas"))]
        if module.startswith(("_pytest", "pytest")) or any(is_impostor(base) for base in cls.__mro__):
            return None
    is_refused = any(name.partition(".")[0] in UNCLAIMABLE_MODULES for name in modules)
    return None if is_refused or (peer.is_tests and peer.is_tests_module(cls.__module__)) else cls


def is_impostor(cls: type) -> bool:
    """Says whether a class calls itself built in, and is not."""
    return cls.__module__ == "builtins" and getattr(builtins, cls.__name__, None) is not cls


def claimed_class(handle: Any) -> type:
    """Returns the local class that a handle's object is an instance of, so that `isinstance` accepts the
    handle.
    """
    mirror = type(handle)
    for base in mirror.__mro__:
        if "_flashpan_place" in vars(base):
            found = find_local_class(mirror._flashpan_peer, *base._flashpan_place)  # type: ignore[attr-defined]
            if found or (found := operators.is_named(handle) and base._flashpan_data_base):  # type: ignore[attr-defined]
                return found  # type: ignore[no-any-return]
    return mirror


def describe_class(peer: Any, cls: Any) -> tuple[Kind, Sequence[Any]]:
    """Returns the kind and the parts of a class."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__[:-1]):
        members.update(vars(base))
    special = [name for name, member in members.items() if name in SPECIAL_METHODS and member is not None]
    is_method = (types.FunctionType, types.MethodDescriptorType)
    methods = [name for name, member in members.items() if type(member) in is_method and name[:2] != "__"]
    fields = None
    if "__dataclass_fields__" in members:
        fields = tuple(field.name for field in sys.modules["dataclasses"].fields(cls))
    place = str(cls.__module__), cls.__qualname__
    documentation = cls.__doc__ if type(cls.__doc__) is str else None
    return CLASS, (cls.__name__, place, documentation, tuple(special), tuple(methods), fields, *cls.__bases__)


def build_class(
    peer: Any, name: str, place: Any, documentation: Any, special: Any, methods: Any, fields: Any, *bases: Any
) -> Any:
    """Returns the mirror of a class, or the class itself if it is a loaded library's exception."""
    module, qualified_name = map(str.__str__, place)
    if not all(issubclass(type(base), type) for base in bases):
        raise TypeError("classes were expected")
    members = {
        "__module__": module if module != "builtins" else "solution",
        "__qualname__": qualified_name,
        "__doc__": documentation and str.__str__(documentation),
        "_flashpan_peer": peer,
        "_flashpan_methods": tuple(method for method in map(str.__str__, methods) if method[:2] != "__"),
        "_flashpan_fields": fields and tuple(map(str.__str__, fields)),
    }
    if any(issubclass(base, BaseException) for base in bases):
        local = find_local_class(peer, module, qualified_name)
        if local and issubclass(local, BaseException):
            return admit_class(peer, local)
        mirror = exception_mirror(name, [base for base in bases if issubclass(base, BaseException)], members)
    else:
        members["_flashpan_place"] = module, qualified_name
        mirror = object_mirror(peer, name, bases, special, members)
    if not peer.is_tests and (module, qualified_name) == ("__main__", name):
        # The sample has this class of the tests' now, and in one program it would have had its name too.
        peer.names[name] = mirror
        if name in peer.bindings:
            peer.bindings[name] = mirror
    return mirror


def object_mirror(
    peer: Any, name: str, bases: Sequence[Any], special: Sequence[str], members: dict[str, Any]
) -> Any:
    """Returns the mirror of a class whose instances are handles."""
    from .objects import common_name

    local_bases = [base for base in bases if type(base) is not Mirror]
    common = [base for base in local_bases if common_name(peer, base)]
    inherited = [base for base in common if type(base) is type and has_plain_instances(base)]
    members.update({key: Member(key, False) for base in inherited for key in dir(base) if key[:2] != "__"})
    members.update({key: Member(key, True) for key in members["_flashpan_methods"] if key[:9] != "_flashpan"})
    members.update({key: SPECIAL_METHODS[key] for key in special})
    data_bases = [base for base in local_bases if class_path(base) in KINDS_OF_CLASSES]
    members["_flashpan_data_base"] = data_bases[0] if data_bases and peer.is_tests else None
    if "__iter__" in special or "__getitem__" in special:
        members["__contains__"] = operators.contains
    members["_flashpan_special"] = frozenset(special)
    members["__class__"] = property(claimed_class)
    members["__copy__"] = lambda self: copy_handle(self, False)
    members["__deepcopy__"] = lambda self, _: copy_handle(self, True)
    members["__doc__"] = Documentation(members["__doc__"])
    members["__slots__"] = ()
    if members["_flashpan_fields"] is not None:
        peer.note_import("dataclasses")
        members["__dataclass_fields__"] = dataclass_fields(members["_flashpan_fields"])
    if members["_flashpan_place"] == ("builtins", "module"):
        # `mock.patch` looks there, and the real one would bring the whole module across.
        members["__dict__"] = property(lambda _: {})
    else:
        members["__dict__"] = property(lambda self: ask(self, "getattr", "__dict__"))
    mirrored: list[Any] = [base for base in bases if type(base) is Mirror] or [Handle]
    try:
        mirror = type.__new__(Mirror, name, (*mirrored, *inherited), members)
    except TypeError:
        mirror = type.__new__(Mirror, name, (mirrored[0],), members)
    for base in common + [find_abstract_base(peer, base) for base in mirrored]:
        if issubclass(type(base), abc.ABCMeta):
            base.register(mirror)
    return mirror


def find_abstract_base(peer: Any, mirror: Any) -> Any:
    """Returns the abstract class of the standard library that a mirror stands for, if any."""
    module, name = getattr(mirror, "_flashpan_place", ("", ""))
    return find_local_class(peer, module, name) if module in ("abc", "collections.abc", "numbers") else None


def exception_mirror(name: str, bases: list[Any], members: dict[str, Any]) -> Any:
    """Returns the mirror of an exception class.

    Its instances are real exceptions, whose methods are remote.
    """
    peer = members["_flashpan_peer"]
    texts: dict[int, str] = {}

    def get_attribute(error: BaseException, key: str) -> Any:
        check_attribute(Origin(peer), key)
        if key.startswith("_"):
            raise AttributeError(key)
        return peer.ask("getattr", error, key)

    members.update(
        __str__=lambda error: texts.get(id(error)) or BaseException.__str__(error),
        __getattr__=get_attribute,
        _flashpan_texts=texts,
    )
    try:
        return type.__new__(Mirror, name, tuple(bases), members)
    except TypeError:
        return type.__new__(Mirror, name, (bases[0],), members)


def copy_handle(handle: Any, is_deep: bool) -> Any:
    """Returns a handle to a copy of the object, which the tests have come by as they did the original."""
    copy = ask(handle, "copy", is_deep)
    if is_handle(copy) and copy is not handle:
        copy._flashpan.is_derived |= handle._flashpan.is_derived
        copy._flashpan.is_constructed = handle._flashpan.is_constructed
    return copy


def describe_object(value: Any) -> tuple[Kind, Sequence[Any]]:
    """Returns the kind and the parts of an object that stays on this side."""
    cls: Any = type(value)
    try:
        # Each process hashes text in its own way, so such content is hashed where it is used.
        if cls.__hash__ is tuple.__hash__ and isinstance(value, tuple):
            hash_key: Any = tuple(value)
        elif isinstance(value, str):
            hash_key = "".join((value,))
        else:
            hash_key = None if cls.__hash__ is object.__hash__ else hash(value)
    except Exception:
        hash_key = 0
    return OBJECT, (cls, hash_key)


def build_object(peer: Any, cls: Any, hash_key: Any) -> Any:
    """Returns the handle for an object."""
    if type(cls) is not Mirror:
        # The class crossed by name, and its instance could not cross as data.
        cls = mirror_of_local_class(peer, cls)
    if not issubclass(cls, Handle):
        raise TypeError("a mirror was expected")
    handle = new_handle(cls, peer)
    handle._flashpan.hash_key = hash_key
    return handle


def mirror_of_local_class(peer: Any, cls: type) -> Any:
    """Returns a mirror for instances on the other side of a class that this side has too."""
    if cls not in peer.local_mirrors:
        name, place, documentation, special, methods, fields, *_ = describe_class(peer, cls)[1]
        peer.local_mirrors[cls] = build_class(peer, name, place, documentation, special, methods, fields, cls)
    return peer.local_mirrors[cls]


CLASS = Reference("class", None, build_class)
OBJECT = Reference("object", None, build_object)
