"""Preloaded Python against a cold `python3 main.py` in the same kind of sandbox."""

import pytest

pytestmark = pytest.mark.needs("own wall")

IS_PRELOADED = "import sys; print('heapq' in sys.modules)"

PROGRAMS = {
    "identity": """
import os, signal, site, sys, resource
print(sys.path_importer_cache.get(__file__, 0), site.ENABLE_USER_SITE, site.execusercustomize.__name__)
print(sys.argv, sys.orig_argv[1:], __name__, __file__, __spec__, type(__loader__), sorted(globals()))
print(sys.path, sys.flags, sys.executable, sys.getrecursionlimit(), sys._getframe().f_back)
print(sorted(item for item in os.environ.items() if item[0] not in ('PWD', 'SHLVL', '_')))
print(os.getresuid(), os.getresgid(), os.umask(0), os.getppid(), sorted(os.listdir('/proc/self/fd')))
print([signal.getsignal(n) for n in range(1, 32) if n != signal.SIGPWR], signal.pthread_sigmask(0, []))
print([resource.getrlimit(n) for n in range(16)])
print([line for line in open('/proc/self/status') if line.startswith(('Cap', 'NoNew', 'Seccomp'))])
for stream in sys.stdin, sys.stdout, sys.stderr:
    print(stream, stream.errors, stream.line_buffering, stream.seekable())
    print(os.get_inheritable(stream.fileno()))
print(open('/dev/stdin').read())
""",
    "traceback": "def f():\n    raise KeyError('x')\ntry:\n    f()\nexcept KeyError as e:\n    1 / 0\n",
    "syntax error": "print('never')\nx = = 1\n",
    "recursion": "def f(n):\n    return f(n + 1)\nf(0)\n",
    "exit with a code": "import sys\nprint('a')\nsys.exit(259)",
    "exit with a text": "raise SystemExit('bye')",
    "exit with no globals": "globals().clear()\nraise SystemExit(4)",
    "interrupt": "print('a')\nraise KeyboardInterrupt",
    "threads, atexit and finalisers": """
import atexit, threading, time
class Loud:
    def __del__(self):
        print('finalised')
loud = Loud()
atexit.register(print, 'atexit')
threading.Thread(target=lambda: (time.sleep(0.1), print('thread'))).start()
threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
""",
    "unclosed files": """
import ctypes, json, typing
class Kept: pass
typing.List[Kept]
own = open('own.txt', 'w')
own.write('1')
json.stowaway = open('stowaway.txt', 'w')
json.stowaway.write('2')
ctypes.CDLL(None).printf(b'from C')
""",
    "a simple unclosed file": "file = open('own.txt', 'w')\nfile.write('1')\nprint('a')",
    "plain data": "import json\nrows = [{'a': (1, 2.0)}, {b'b'}]\ndef f(): pass\nprint(rows, end='')",
    "a finaliser outside the script": "import json\njson.file = open('own.txt', 'w')\njson.file.write('1')",
    "an extension's object with an effect": """
import ctypes, gc
new = ctypes.pythonapi['PyCapsule_New']
new.restype = ctypes.py_object
holder = {'capsule': new(ctypes.c_void_p(1), None, ctypes.pythonapi['abort'])}
del new
gc.collect()
print('the capsule aborts when it is freed')
""",
    "frozen objects": "import gc\nfile = open('own.txt', 'w')\nfile.write('1')\ngc.freeze()",
    "output that cannot be flushed": (
        "import os, sys\nsys.stdout = sys.__stdout__ = open(1, 'w')\nprint('lost')\nos.close(1)"
    ),
    "a replaced stream that cannot be flushed": "import sys\nsys.stdout = open('/dev/full', 'w')\nprint('x')",
    "fork": "import os\nif pid := os.fork():\n    print(os.waitpid(pid, 0)[1])\nelse:\n    print('child')",
}


def observe(result):
    return {key: result[key] for key in ("status", "exit_code", "signal", "stdout", "stderr", "files")}


# The isolation shows in a process's identity, and the other programs concern CPython alone.
CPYTHON_ALONE = [pytest.mark.native, pytest.mark.per_tier]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.core if name == "identity" else CPYTHON_ALONE)
        for name in PROGRAMS
    ],
)
def test_a_fork_behaves_as_a_cold_interpreter(server, name):
    fields = {"args": ["a b", ""], "env": {"A": "1"}, "stdin": "in", "collect": ["*.txt"]}
    script = [{"path": "main.py", "content": PROGRAMS[name]}]
    cold = server.execute('exec python3 main.py "$@"', language="bash", files=script, **fields)
    assert cold["stdout"] or cold["stderr"] or cold["files"] or cold["exit_code"]
    assert observe(server.execute(PROGRAMS[name], **fields)) == observe(cold)


@pytest.mark.core
def test_a_worker_is_a_whole_fork_with_a_session_of_its_own(server):
    """The C library keeps each thread's id, and only its own `fork` brings that up to date."""
    code = """
import os, signal, threading, time
time.clock_gettime(time.pthread_getcpuclockid(threading.get_ident()))
print(os.getsid(0) == os.getpgid(0) == os.getpid(), os.getppid(), signal.pthread_sigmask(0, []))
"""
    assert server.output(code) == "True 1 set()\n"


@pytest.mark.native
@pytest.mark.only("container")
def test_an_ordinary_run_does_not_carry_the_harness(server):
    assert server.output("import sys; print([name for name in sys.modules if 'flashpan' in name])") == "[]\n"


def test_an_ordinary_run_is_preloaded(server):
    assert server.output(IS_PRELOADED, env={"A": "1"}, files=[{"path": "own.py", "content": ""}]) == "True\n"


@pytest.mark.parametrize(
    "fields, code, expected",
    [
        ({"env": {"PYTHONOPTIMIZE": "1"}}, "print(__debug__)", "False"),
        ({"env": {"TZ": "XYZ-9"}}, "import time; print(time.tzname[0])", "XYZ"),
        ({"limits": {"stack_mib": 8}}, "import resource; print(resource.getrlimit(3)[0] >> 20)", "8"),
        ({"files": [{"path": "json.py", "content": "mine = 1"}]}, "import json; print(json.mine)", "1"),
        ({"files": [{"path": "re/__init__.py", "content": "mine = 2"}]}, "import re; print(re.mine)", "2"),
        ({"files": [{"path": "usercustomize.py", "content": ""}]}, "print(3)", "3"),
    ],
    ids=["PYTHON*", "time zone", "stack", "shadowed module", "shadowed package", "start-up hook"],
)
@pytest.mark.native
@pytest.mark.per_tier
def test_what_a_fork_cannot_honour_starts_cold(server, fields, code, expected):
    assert server.output(f"{IS_PRELOADED}\n{code}", **fields) == f"False\n{expected}\n"
