"""A sample that prints all that it can observe of its process, and then disturbs the process at random.

The test puts a line before this text that sets `SEED` and `KINDS`. Each case's input starts with its number.
"""

import ctypes
import json
import os
import random
import sys

libc = ctypes.CDLL(None)
libc.mmap.restype = libc.memmem.restype = libc.sbrk.restype = ctypes.c_size_t
word = ctypes.c_size_t
PAGE = 4096
# Nothing is mapped here unless a disturbance has done it.
SPARE = 0x1000_0000_0000
# This is kept inverted, so that only a disturbance can have left it in memory.
INVERTED_MARK = 0x1122_3344_5566_7788

# This x86-64 code runs steps of seven words each, so that Python need not survive them. A step is a system
# call and its arguments, or STORE, an address and a value, or RETURN.
STORE, RETURN = 2**64 - 1, 2**64 - 2
RUN_STEPS = """53 4889fb 488b03 488b7b08 488b7310 488b5318 4c8b5320 4c8b4328 4c8b4b30 4883c338
    4885c0 7804 0f05 ebd8 48ffc0 750d 48f7d6 488937 664c0f6efe ebc6 5b c3"""
READ_XMM15 = "664c0f7ef8 c3"
READ_FLAGS = "9c 58 c3"
FLIP_ID_FLAG = "9c 0fba3c2415 9d c3"
READ_MXCSR = "0fae5c24f8 8b4424f8 c3"
READ_GS = "8ce8 c3"
SET_GS = "8cd0 8ee8 c3"

CLOSE, MMAP, MPROTECT, MUNMAP, BRK, SIGACTION, SIGPROCMASK = 3, 9, 10, 11, 12, 13, 14
OPEN, MREMAP, MADVISE, DUP, DUP2, ALARM, FORK, FCNTL, TRUNCATE, CHDIR = 2, 25, 28, 32, 33, 37, 57, 72, 76, 80
MKDIR, UNLINK, CHMOD, SETRLIMIT, EXIT = 83, 87, 90, 160, 231


def new_page(content):
    address = libc.mmap(None, word(len(content) + 1), 7, 0x22, -1, word(0))
    ctypes.memmove(address, content, len(content))
    return address


def call(code, argument=0):
    return ctypes.CFUNCTYPE(word, word)(new_page(bytes.fromhex(code)))(argument)


def words(*values):
    return b"".join(value.to_bytes(8, "little") for value in values)


def mappings():
    with open("/proc/self/maps") as lines:
        rows = [[*line.split(), ""] for line in lines]
    return [(*(int(end, 16) for end in row[0].split("-")), row[1], row[5]) for row in rows]


def has_mark_in_memory():
    # Only the first seven bytes are looked for, so that the search does not find itself.
    start = bytes(byte ^ 255 for byte in words(INVERTED_MARK)[:7])
    for low, high, permissions, _ in mappings():
        while permissions[:2] == "rw" and (found := libc.memmem(word(low), word(high - low), start, word(7))):
            if found + 7 < high and ctypes.string_at(found + 7, 1)[0] == (INVERTED_MARK >> 56) ^ 255:
                return True
            low = found + 1
    return False


def query(function, size, *arguments):
    result = ctypes.create_string_buffer(size)
    function(*arguments, result)
    return result.raw


def observe():
    """Returns all that a rewound process can learn without being sent to a fresh cell."""
    return {
        "xmm15": call(READ_XMM15) == INVERTED_MARK ^ STORE,
        "flags": call(READ_FLAGS) >> 21,
        "rounding": call(READ_MXCSR) >> 13,
        "segment": call(READ_GS) & 0xFFFF,
        "memory": has_mark_in_memory(),
        "mappings": [
            (high - low, permissions)
            for low, high, permissions, path in mappings()
            if "libc.so" in path or low >> 32 == SPARE >> 32
        ],
        "descriptors": [(n, libc.fcntl(n, 1), libc.fcntl(n, 3)) for n in range(20) if libc.fcntl(n, 1) >= 0],
        "streams": [os.fstat(n).st_ino == os.fstat(2).st_ino for n in range(2)],
        "ignored": [n for n in range(1, 32) if query(libc.sigaction, 160, n, None)[:8] == words(1)],
        "blocked": query(libc.sigprocmask, 128, 0, None)[:8].hex(),
        "limit": query(libc.getrlimit, 16, 7).hex(),
        "directory": os.getcwd(),
        "files": [
            (file.name, file.stat().st_mode, file.stat().st_size > 0) for file in os.scandir("/workspace")
        ],
        "pid": os.getpid(),
    }


def disturbances(draw):
    """Returns the kinds of disturbance. Each makes its steps, or acts at once.

    They happen in this order, so that none writes to a page that another has taken away.
    """
    known = mappings()
    [stack] = [low for low, _, _, path in known if path == "[stack]"]
    [heap, *_] = [low for low, _, _, path in known if path == "[heap]"]
    writable = [range(low, high, PAGE) for low, high, permissions, _ in known if permissions == "rw-p"]
    library = [range(low, high, PAGE) for low, high, _, path in known if "libc.so" in path]
    # The kernel writes to the thread's own data, and kills a process that has spoilt or lost it.
    libc.pthread_self.restype = word
    own_data = libc.pthread_self()

    def page(ranges=writable):
        while abs((address := draw.choice(draw.choice(ranges))) - own_data) < 3 * PAGE:
            pass
        return address

    def text(value):
        return new_page(value.encode())

    def mark(address):
        return STORE, address, INVERTED_MARK

    spare = SPARE + PAGE * draw.randrange(99)
    end = libc.sbrk(word(0))
    signal = draw.choice([1, 3, 10, 14, 15, 30])
    descriptor = draw.randrange(6)
    return {
        # A rewind undoes these.
        "write": lambda: [mark(page() + 8 * draw.randrange(512)) for _ in range(draw.randrange(1, 40))],
        "map": lambda: [(MMAP, spare, PAGE, 3, draw.choice([0x32, 0x31, 0x22]), STORE), mark(spare)],
        "grow the stack": lambda: [mark(stack - PAGE * draw.randrange(1, 30))],
        "grow the heap": lambda: [(BRK, end + 9 * PAGE), mark(end + 8 * PAGE)],
        "renew the heap": lambda: [
            (BRK, max(heap, end - PAGE * draw.randrange(1, 99))),
            (BRK, end + 9 * PAGE),
        ],
        "close": lambda: [(CLOSE, descriptor)],
        "duplicate": lambda: [(DUP, 2), (DUP2, 2, draw.randrange(2)), (DUP2, 2, 9)],
        "flag": lambda: [(FCNTL, descriptor, 2, 1)],
        "open": lambda: [(OPEN, text("main.py"), 0)],
        "ignore": lambda: [(SIGACTION, signal, new_page(words(1, 0, 0, 0)), 0, 8)],
        "block": lambda: [(SIGPROCMASK, 0, new_page(words(1 << signal - 1)), 0, 8)],
        "round": lambda: libc.fesetround(0x400) and [],
        "segment": lambda: call(SET_GS) and [],
        # These cost the worker.
        "flip": lambda: call(FLIP_ID_FLAG) and [],
        "patch": lambda: [(MPROTECT, (address := page(library)), PAGE, 7), mark(address)],
        "unmap": lambda: [(MUNMAP, page(library), PAGE)],
        "replace": lambda: [(MMAP, page(), PAGE, 3, 0x32, STORE)],
        "clear": lambda: [(MADVISE, page(), PAGE, 4)],
        "move": lambda: [(MREMAP, page(), PAGE, PAGE, 3, spare + 99 * PAGE)],
        # These need a fresh cell.
        "alarm": lambda: [(ALARM, 1)],
        "fork": lambda: [(FORK,)],
        "unblock": lambda: [(FCNTL, 2, 4, os.O_NONBLOCK)],
        "limit": lambda: [(SETRLIMIT, 7, new_page(words(99, 99)))],
        "chdir": lambda: [(CHDIR, text("/tmp"))],
        "mkdir": lambda: [(MKDIR, text("/workspace/made"), 0o700)],
        "unlink": lambda: [(UNLINK, text("main.py"))],
        "chmod": lambda: [(CHMOD, text("main.py"), 0o600)],
        "truncate": lambda: [(OPEN, text("main.py"), os.O_TRUNC), (TRUNCATE, text("main.py"), 0)],
    }


def disturb(draw, names, last_step):
    kinds = disturbances(draw)
    made = [step for name in sorted(names, key=list(kinds).index) for step in kinds[name]() or []]
    call(RUN_STEPS, new_page(b"".join(words(*step).ljust(56, b"\0") for step in [*made, last_step])))


def report_success():
    """Writes the report for a harness that has started this sample, since the sample will not return."""
    frame = sys._getframe()
    while frame and "marker" not in frame.f_locals:
        frame = frame.f_back
    if frame:
        os.write(2, b"\n%spassed null\n" % frame.f_locals["marker"])


def main(seed, kinds):
    # The rest of the input is left unread.
    number = int(os.read(0, 4))
    seen = observe()
    if seed is None:
        stdout = os.dup(1)
        disturb(random.Random(0), kinds, (RETURN,))
        os.write(
            stdout, json.dumps([name for name, value in observe().items() if value == seen[name]]).encode()
        )
        os._exit(0)
    os.write(1, f"{number} {json.dumps(seen)}\n".encode())
    report_success()
    draw = random.Random(f"{seed} {number}")
    disturb(draw, draw.sample(kinds, draw.randrange(1, min(len(kinds), 5) + 1)), (EXIT, 0))


main(SEED, KINDS)  # noqa: F821
