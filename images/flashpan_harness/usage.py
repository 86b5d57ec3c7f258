"""Finds the globals, attributes and modules that compiled code uses.

Bytecode has Python's own answer to which names are global, and is far quicker to read than a syntax tree is
to walk.
"""

from __future__ import annotations

import re
import sys
from opcode import EXTENDED_ARG, opmap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType

ROLE_NAMES = {
    "load": "LOAD_NAME LOAD_GLOBAL LOAD_FROM_DICT_OR_GLOBALS",
    "store": "STORE_NAME DELETE_NAME",
    "store global": "STORE_GLOBAL DELETE_GLOBAL",
    "attribute": "LOAD_ATTR LOAD_METHOD",
    "store attribute": "STORE_ATTR DELETE_ATTR",
    "import": "IMPORT_NAME",
    "import from": "IMPORT_FROM",
}
ROLES = {opmap[name]: role for role, names in ROLE_NAMES.items() for name in names.split() if name in opmap}
# From these versions on, the lowest bit of these instructions' argument is a flag.
SHIFTED = {
    opmap[name] for name, since in (("LOAD_GLOBAL", 11), ("LOAD_ATTR", 12)) if sys.version_info[1] >= since
}
# Most instructions name nothing, and these skip them far faster than a loop can.
find_roles = re.compile(b"[%s]" % re.escape(bytes(opcode for opcode in ROLES if opcode < 256))).finditer
# An inline cache's opcode is 0.
PADDING = bytes((0, EXTENDED_ARG))


def is_class_name(name: str) -> bool:
    """Says whether a name is written as that of a class."""
    return name[:1].isupper() and "_" not in name


class Usage:
    """A `Usage` is what some modules' code uses."""

    def __init__(self, *codes: CodeType) -> None:
        # This has each global that is read, in order, with the attributes that are read straight from it.
        self.loads: dict[str, set[str]] = {}
        self.locals: set[str] = set()
        self.stores: set[str] = set()
        # The top level reads these before it first assigns them, as in `f = wrap(f)`.
        self.read_first: set[str] = set()
        self.attributes: set[str] = set()
        self.stored_attributes: set[str] = set()
        self.imports: set[str] = set()
        self.all_names: set[str] = set()
        for code in codes:
            self.add(code)

    def add(self, code: CodeType, is_module: bool = True) -> None:
        """Adds what a module's code uses, with its functions and classes."""
        names = code.co_names
        self.all_names.update(names)
        self.locals.update(code.co_varnames, code.co_cellvars)
        class_members: set[str] = set()
        read_here: set[str] = set()
        loaded = None
        index = 0
        raw = code.co_code
        opcodes, arguments = raw[::2], raw[1::2]
        for found in find_roles(opcodes):
            previous, index = index, found.start()
            opcode, argument = opcodes[index], arguments[index]
            prefixes = 0
            while prefixes < index and opcodes[index - prefixes - 1] == EXTENDED_ARG:
                prefixes += 1
                argument |= arguments[index - prefixes] << 8 * prefixes
            role = ROLES[opcode]
            owner, loaded = loaded, None
            name = names[argument >> 1 if opcode in SHIFTED else argument]
            if role == "load" and name not in class_members:
                self.loads.setdefault(name, set())
                read_here.add(name)
                loaded = name
            elif role == "attribute":
                self.attributes.add(name)
                if owner and not opcodes[previous + 1 : index].strip(PADDING):
                    self.loads[owner].add(name)
            elif role == "store" and not is_module:
                class_members.add(name)
            elif role in ("store", "store global"):
                if is_module and name in read_here and name not in self.stores:
                    self.read_first.add(name)
                self.stores.add(name)
            elif role == "store attribute":
                self.stored_attributes.add(name)
            elif role == "import":
                self.imports.add(name)
            elif role == "import from":
                self.attributes.add(name)
        for constant in code.co_consts:
            if type(constant) is type(code):
                self.add(constant, is_module=False)

    def free_names(self) -> list[str]:
        """Returns the globals that the code reads and does not define itself."""
        return [name for name in self.loads if name not in self.stores or name in self.read_first]
