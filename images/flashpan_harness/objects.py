"""Decides how a less common value crosses the link: as data, by name or as a handle."""

from __future__ import annotations

import enum
import functools
import sys
import types

from . import library_values, mirrors
from .exceptions import admit_class, may_restore
from .handles import describe_function
from .mirrors import has_plain_instances
from .values import KINDS, KINDS_OF_CLASSES, Container, PeerKind, Reference, class_path, pairs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from .values import Kind

FUNCTION_CLASSES = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    functools.partial,
    mirrors.BoundMethod,
)
# These classes cross by name to the tests too. So do those of the kinds of data.
PLAIN_CLASSES = {"builtins.object": object, "builtins.bool": bool, "builtins.NoneType": type(None)}


def describe(peer: Any, value: Any) -> tuple[Kind, Sequence[Any]]:
    """Returns the kind and the parts of a value."""
    try:
        described = (
            describe_class(peer, value) if issubclass(type(value), type) else describe_data(peer, value)
        )
    except Exception:
        # Its class only resembles one that crosses as data.
        described = None
    if described:
        return described
    if peer.is_tests:
        if place := public_place(peer, value):
            return IMPORTED, place
        peer.handed_over.add(id(value))
    if issubclass(type(value), type):
        return mirrors.describe_class(peer, value)
    if type(value) in FUNCTION_CLASSES:
        return describe_function(value)
    if type(value) is types.CoroutineType:
        return COROUTINE, ()
    return mirrors.describe_object(value)


def describe_class(peer: Any, cls: Any) -> tuple[Kind, Sequence[Any]] | None:
    """Describes a class that the tests' side can find by itself."""
    if name := common_name(peer, cls):
        return COMMON_CLASS, (name,)
    path = class_path(cls)
    if path.startswith("numpy."):
        from . import array_values  # noqa: F401
    if not peer.is_tests and is_data_class(path, cls) and find_data_class(path) is cls:
        return DATA_CLASS, (path,)
    return None


def describe_data(peer: Any, value: Any) -> tuple[Kind, Sequence[Any]] | None:
    """Describes an instance, if it crosses as data."""
    cls: Any = type(value)
    if common_name(peer, cls):
        if issubclass(cls, enum.Enum):
            return MEMBER, (cls, value._value_)
        if issubclass(cls, tuple):
            return COMMON_TUPLE, (cls, *tuple.__iter__(value))
        if has_plain_instances(cls):
            return RECORD, (cls,)
    if not peer.is_tests and any(id(base) in peer.named_classes for base in cls.__mro__):
        # The tests are about this class, so its own methods must run even if it extends a list.
        return None
    if issubclass(cls, enum.Enum) and find_loaded(cls.__module__, cls.__qualname__) is cls:
        if cls.__module__ not in ("__main__", "builtins", "solution") and not is_problems_module(
            peer, cls.__module__
        ):
            return LIBRARY_MEMBER, (cls.__module__, cls.__qualname__, value._value_)
    if peer.is_tests and hasattr(cls, "__fspath__") and cls.__module__.startswith(("_pytest.", "py.")):
        return library_values.PATH, ("Path", value.__fspath__())
    kind = data_kind(peer, cls)
    if kind is KINDS["tuple"] and hasattr(cls, "_fields"):
        kind = library_values.NAMED_TUPLE
    elif kind is KINDS["tuple"] and hasattr(cls, "n_fields"):
        # Such a tuple, as from `os.stat`, has more fields than items.
        return None
    elif kind is KINDS["tuple"] and cls.__module__.startswith("matplotlib."):
        # A container of artists has attributes too, such as `patches`.
        return None
    return (kind, kind.split(value)) if kind else None


def data_kind(peer: Any, cls: type) -> Kind | None:
    """Returns the kind of data that a class is, or extends."""
    for base in cls.__mro__:
        path = class_path(base)
        if path.startswith("pandas.") and not peer.has_pandas:
            return None
        if path.startswith(("numpy.", "pandas.")):
            from . import array_values  # noqa: F401
        # Under human-eval, the sample's own classes have `builtins` as their module.
        if path in KINDS_OF_CLASSES and not (
            base.__module__ == "builtins" and base.__flags__ & mirrors.HEAP_TYPE
        ):
            return KINDS_OF_CLASSES[path]
    return None


def is_data_class(path: str, cls: Any) -> bool:
    """Says whether a class makes nothing but data, so that the tests may call it at the sample's word."""
    if path.startswith("numpy."):
        # Given a buffer, `ndarray` itself would read any bytes as pointers.
        return issubclass(cls, sys.modules["numpy"].number)
    return path in PLAIN_CLASSES or (
        path in KINDS_OF_CLASSES and not path.startswith(("pandas.", "pathlib."))
    )


def find_data_class(path: str) -> Any:
    """Returns the class of a kind of data."""
    if path in PLAIN_CLASSES:
        return PLAIN_CLASSES[path]
    module, _, name = path.partition(".")
    if path not in KINDS_OF_CLASSES and module != "numpy":
        raise ValueError("that class does not cross")
    cls = vars(__import__(module))[name]
    if not issubclass(type(cls), type) or not is_data_class(path, cls):
        raise ValueError("that class does not cross")
    return cls


def build_data_class(peer: Any, path: str) -> Any:
    """Returns the class that the sample has named, whose module may have to be imported."""
    peer.note_import(path.partition(".")[0])
    return find_data_class(path)


def find_loaded(module: str, qualified_name: str) -> Any:
    """Returns what has this name in a module that is already loaded, or `None`. No code runs to find it."""
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        is_namespace = issubclass(type(found), (types.ModuleType, type))
        found = vars(found).get(name) if is_namespace else None
    return found


def is_problems_module(peer: Any, module: str) -> bool:
    """Says whether a module is the tests' own, or one of the problem's files."""
    return bool(peer.is_tests_module(module)) if peer.is_tests else module in peer.common_modules


def public_place(peer: Any, value: Any) -> tuple[str, str] | None:
    """Returns the module and name by which the sample imports a library's module, class or function."""
    if issubclass(type(value), types.ModuleType):
        module, name = value.__name__, ""
    elif issubclass(
        type(value), (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
    ):
        owner = getattr(value, "__objclass__", value) if type(value) is types.MethodDescriptorType else value
        module, name = str(owner.__module__), value.__qualname__
        if find_loaded(module, name) is not value:
            return None
    else:
        return None
    # A mock's classes are described, since importing them would cost the sample more than its test does.
    return (
        None if peer.is_tests_module(module) or module.startswith(("unittest", "_pytest")) else (module, name)
    )


def import_place(peer: Any, module: str, name: str) -> Any:
    """Returns what `public_place` named. Only the sample's side imports what it is told to."""
    if peer.is_tests:
        raise ValueError("the sample may not choose what to import")
    __import__(module)
    return functools.reduce(getattr, name.split("."), sys.modules[module]) if name else sys.modules[module]


def common_name(peer: Any, cls: Any) -> str | None:
    """Returns the name by which both sides know a class that each of them defines."""
    if cls.__module__ in peer.common_modules and find_loaded(cls.__module__, cls.__qualname__) is cls:
        return f"{cls.__module__}:{cls.__qualname__}"
    name = cls.__qualname__
    is_own = peer.names.get(name) is cls or cls.__module__ == peer.names.get("__name__")
    return name if name in peer.common_classes and is_own else None


def find_common_class(peer: Any, name: str) -> Any:
    """Returns the class that `common_name` named."""
    module, _, qualified_name = name.rpartition(":")
    if module in peer.common_modules:
        __import__(module)
        cls = find_loaded(module, qualified_name)
    else:
        cls = peer.names[name]
    if not issubclass(type(cls), type) or common_name(peer, cls) != name:
        raise ValueError("that is no common class")
    if issubclass(cls, BaseException):
        return admit_class(peer, cls)
    return cls


def checked_common(peer: Any, cls: Any, base: type) -> Any:
    """Returns a class that must be a common one, and extend `base`."""
    if not issubclass(type(cls), type) or not issubclass(cls, base) or not common_name(peer, cls):
        raise ValueError("that is no common class")
    return cls


def slot_names(cls: type) -> list[str]:
    """Returns the names of a class's slots."""
    members = [(name, member) for base in cls.__mro__ for name, member in vars(base).items()]
    return [
        name for name, member in members if type(member) is types.MemberDescriptorType and name[:2] != "__"
    ]


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns an object's own attributes."""
    attributes = getattr(value, "__dict__", {})
    if callable(attributes):
        # The class has a method of that name, which hides them.
        attributes = {}
    if hasattr(type(value), "__slots__"):
        slots = {name: getattr(value, name) for name in slot_names(type(value)) if hasattr(value, name)}
        return {**attributes, **slots}
    return attributes


def record_contents(record: Any) -> list[Any]:
    """Returns the names of a record's attributes, and then their values."""
    attributes = attributes_of(record)
    return [*attributes, *attributes.values()]


def fill_record(record: Any, items: list[Any]) -> None:
    """Replaces the attributes of a record."""
    cls = type(record)
    attributes = {name: value for name, value in pairs(items) if may_restore(cls, name)}
    for name in slot_names(cls) if hasattr(cls, "__slots__") else ():
        if name in attributes:
            object.__setattr__(record, name, attributes.pop(name))
    if hasattr(record, "__dict__"):
        own = {name: value for name, value in vars(record).items() if not may_restore(cls, name)}
        vars(record).clear()
        vars(record).update(attributes, **own)


def find_library_member(peer: Any, module: str, name: str, value: Any) -> Any:
    """Returns a member of a library's enumeration, or its plain value if that library is not loaded here."""
    cls = find_loaded(module, name) if peer.is_tests else import_place(peer, module, name)
    return cls(value) if issubclass(type(cls), enum.EnumMeta) else value


def build_coroutine(peer: Any) -> Any:
    """Returns a coroutine that awaits the other side's."""

    async def remote() -> Any:
        from .coroutines import wait_for

        return await wait_for(peer, coroutine)

    coroutine = remote()
    return coroutine


# A record is an instance of a common class, such as the prompt's `ListNode`.
RECORD = Container(
    "record",
    lambda peer, cls: object.__new__(checked_common(peer, cls, object)),
    record_contents,
    fill_record,
)
RECORD.takes_peer = True
COMMON_CLASS = PeerKind("common class", None, find_common_class)
COMMON_TUPLE = PeerKind(
    "common tuple", None, lambda peer, cls, *items: tuple.__new__(checked_common(peer, cls, tuple), items)
)
MEMBER = PeerKind("member", None, lambda peer, cls, value: checked_common(peer, cls, enum.Enum)(value))
LIBRARY_MEMBER = PeerKind("library member", None, find_library_member)
DATA_CLASS = PeerKind("data class", None, build_data_class)
IMPORTED = Reference("imported", None, import_place)
COROUTINE = Reference("coroutine", None, build_coroutine)
