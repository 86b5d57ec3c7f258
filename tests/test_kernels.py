"""The interpreter kernels, driven over their control socket from inside a sandbox."""

import base64
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.host import SCALE

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

KERNELS = Path(__file__).parent.parent / "images/kernels"

# Plays the host. A cell that prints READY is interrupted, and every cell follows a SIGINT that finds it idle.
DRIVER = r"""
import json, os, select, signal, socket, subprocess, sys, time

command, cells = json.load(sys.stdin)
ours, theirs = socket.socketpair()
kernel = subprocess.Popen(command, stdin=theirs, stdout=-1, stderr=-1, start_new_session=True)
theirs.close()
streams = {kernel.stdout.fileno(): "stdout", kernel.stderr.fileno(): "stderr", ours.fileno(): "control"}
answers = []
for number, (code, env) in enumerate(cells):
    if number:
        os.killpg(kernel.pid, signal.SIGINT)
        # On a busy host the signal may be heard late, and be taken for the next cell's.
        for _ in range(500):
            time.sleep(0.01)
            threads = subprocess.run(f"cat /proc/{kernel.pid}/task/*/stat", shell=True, capture_output=True)
            if b") R " not in threads.stdout:
                break
    fields = [f"{number:x}", str(len(env)), *(f"{name}={value}" for name, value in env.items()), code]
    ours.sendall("".join(field + "\0" for field in fields).encode())
    got = {name: bytearray() for name in streams.values()}
    while ready := select.select(streams, [], [], 0 if b'"end"' in got["control"][-40:] else None)[0]:
        for fd in ready:
            chunk = os.read(fd, 1 << 20)
            assert chunk, f"the kernel died in {code!r}: {got}"
            got[streams[fd]] += chunk
        if b"READY\n" in got["stdout"]:
            got["stdout"] = got["stdout"].replace(b"READY\n", b"")
            time.sleep(0.05)
            os.killpg(kernel.pid, signal.SIGINT)
    answers.append({name: data.decode() for name, data in got.items()})
ours.close()
assert kernel.wait() == 0
json.dump(answers, sys.stdout)
"""


def command(language):
    def source(name):
        return (KERNELS / name).read_text()

    node = 'exec node --expose-internals -e "$0" 3<&0 </dev/null'
    return {
        "python": ["python3", "-c", source("python.py"), source("charts.py"), source("results.py")],
        "javascript": ["/bin/sh", "-c", node, source("javascript.js")],
        "bash": ["bash", "-c", source("bash.sh")],
    }[language]


def outcome(number, answer):
    assert answer["control"].isascii()
    begin, count, *messages, end = map(json.loads, answer["control"].splitlines())
    assert (begin, end) == ({"type": "begin", "id": f"{number:x}"}, {"type": "end", "id": f"{number:x}"})
    assert count == {"type": "number_of_executions", "execution_count": number + 1}
    results = [message for message in messages if message["type"] == "result"]
    errors = [message for message in messages if message["type"] == "error"]
    assert len(errors) <= 1 and len(results) + len(errors) == len(messages)
    return SimpleNamespace(
        **answer,
        results=results,
        text=next((result["text"] for result in results if result["is_main_result"]), None),
        error=errors[0] if errors else {},
        failure=errors[0]["name"] if errors else None,
    )


@pytest.fixture
def check(server):
    """Runs (code, expected) pairs in one kernel, and returns the outcomes. Errors must be expected."""

    def run(language, *cells, image="base"):
        requests = [(code, expected.get("env", {})) for code, expected in cells]
        stdin = json.dumps([command(language), requests])
        ran = server.execute_when_ready(DRIVER, image=image, stdin=stdin, timeout=60 * SCALE)
        assert ran["status"] == "ok", ran["stderr"]
        outcomes = [outcome(*pair) for pair in enumerate(json.loads(ran["stdout"]))]
        for (code, expected), found in zip(cells, outcomes, strict=True):
            wanted = {"failure": None, **expected}
            wanted.pop("env", None)
            assert {name: getattr(found, name) for name in wanted} == wanted, (code, found)
        return outcomes

    return run


STOPPED = {"failure": "KeyboardInterrupt", "stdout": ""}


@pytest.mark.parametrize("image", ["base", "datascience"])
def test_python_keeps_its_state_through_errors_interrupts_and_forks(check, image):
    failed, rich, *_, large = check(
        "python",
        ("def f():\n    return 1 / 0\nf()", {"failure": "ZeroDivisionError", "stderr": ""}),
        ("class A:\n    def _repr_html_(self): return '<b>'\ndisplay(A()); {'a': [1, float('nan')]}", {}),
        (
            "\n    import asyncio, os, sys, time\n    x = 1; print('é'); x\n    ",
            {"text": "1", "stdout": "é\n"},
        ),
        ("'matplotlib' in sys.modules, sys.argv", {"text": "(False, [''])"}),
        ("x;", {"results": []}),
        ("", {"results": []}),
        ("os.environ['HOME'] + os.environ['A']", {"env": {"HOME": "h", "A": "=é"}, "text": "h=é"}),
        ("os.environ['HOME'], os.getenv('A')", {"text": "('/home/user', None)"}),
        ("def (", {"failure": "SyntaxError"}),
        ("exit(3)", {"failure": "SystemExit", "stderr": ""}),
        ("input()", {"failure": "EOFError"}),
        ("raise ValueError('\\ud800')", {"failure": "ValueError"}),
        ("task = asyncio.create_task(asyncio.sleep(0.02, 7)); await asyncio.sleep(0)", {}),
        ("await task", {"text": "7"}),
        ("asyncio.run(asyncio.sleep(0, 8))", {"text": "8"}),
        ("print('READY')\nwhile True: pass", STOPPED),
        ("print('READY'); time.sleep(99)", STOPPED),
        ("import subprocess; subprocess.run('echo READY; sleep 99', shell=True)", STOPPED),
        ("print('READY')\nwhile True: await asyncio.sleep(0.01); y = time.time()", STOPPED),
        ("await asyncio.sleep(0); print('READY')\nwhile True: pass", STOPPED),
        ("y = 0; await asyncio.sleep(0.05); y", {"text": "0", "stderr": ""}),
        ("if os.fork(): x += os.wait()[1]\nx", {"text": "1"}),
        ("os.wait()[1] >> 8 if os.fork() else sys.exit(5)", {"text": "5"}),
        ("import multiprocessing as m\ndef g(n): return -n\nwith m.Pool(1) as p: r = p.map(g, [1])", {}),
        ("display({'text/html': 'x' * 2**25}, raw=True); r, x", {"text": "([-1], 1)"}),
        image=image,
    )
    assert failed.error["value"] == "division by zero"
    assert "return 1 / 0" in failed.error["traceback"] and failed.error["traceback"].count("File ") == 2
    assert [rich.results[0]["html"], rich.results[1]["json"]] == ["<b>", {"a": [1, None]}]
    assert "over 32 MiB" in large.results[0]["text"]


def test_ipython_gives_shell_commands_magics_tables_images_and_charts(check):
    plots = """
        import datetime, matplotlib.pyplot as plt
        _, axes = plt.subplots(1, 6)
        axes[0].plot([datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)], ["a", "b"])
        axes[0].set_xlabel("Time (s)")
        axes[1].scatter([1], [2], label="dots")
        axes[2].barh(["p", "q"], [3, 3])
        axes[3].pie([9, 1], labels=["most", "rest"])
        axes[4].boxplot([[95, 89, 76, 91, 84, 87]])
        axes[5].imshow([[1]])
        plt.show()
    """
    table, saved, drawn, unshown, *_ = check(
        "python",
        ("import pandas as pd; pd.DataFrame({'a': [1.5, None], 't': pd.to_datetime(['2024', None])})", {}),
        ("from PIL import Image; i = Image.new('RGB', (2, 2)); i.save('i.png'); i.show()", {}),
        (plots, {"stderr": ""}),
        ("%matplotlib inline\nplt.plot([1, 2]);", {"stdout": ""}),
        ("n = 2\n!echo {n}; printenv MPLBACKEND", {"stdout": "2\nAgg\n", "results": []}),
        ("%cd -q /tmp\nhere = !pwd\nhere[0]", {"text": "/tmp"}),
        ("%%bash\necho hi", {"stdout": "hi\n"}),
        ("%nonsense", {"failure": "UsageError"}),
        ("!echo READY; sleep 99\nprint('after')", STOPPED),
        image="datascience",
    )
    assert table.results[0]["data"] == {"a": [1.5, None], "t": ["2024-01-01T00:00:00", None]}
    assert "<table" in table.results[0]["html"]
    pictures = saved.results + drawn.results + unshown.results
    assert [base64.b64decode(result["png"])[:4] for result in pictures] == [b"\x89PNG"] * 4
    line, scatter, bar, pie, box, other = drawn.results[0]["chart"]["elements"]
    assert (line["x_scale"], line["y_scale"], line["x_unit"]) == ("datetime", "categorical", "s")
    assert line["elements"][0]["points"][1] == ["2024-01-02T00:00:00", "b"]
    assert scatter["elements"] == [{"label": "dots", "points": [[1, 2]]}]
    assert [(each["label"], each["value"]) for each in bar["elements"]] == [("p", 3), ("q", 3)]
    assert [(each["label"], each["angle"]) for each in pie["elements"]] == [("most", 324), ("rest", 36)]
    assert list(box["elements"][0].values()) == ["1", 84, 84.75, 88, 90.5, 95, [76]]
    assert other["type"] == "unknown"


def test_javascript_keeps_its_state_through_errors_and_interrupts(check):
    ready = "console.log('READY');"
    failed, late, value, *_ = check(
        "javascript",
        ("f()\nfunction f() {\n  null.x }", {"failure": "TypeError", "stderr": ""}),
        ("setTimeout(() => { throw Error('late') }); await new Promise(r => setTimeout(r, 20))", {}),
        ("{a: ['é']}", {}),
        (
            "const {a, b: [c]} = {a: 1, b: [2]}; let n\nclass K {}\nfor (var i = 0; i < 3; i++);",
            {"text": None},
        ),
        ("[a, c, n, K.name, i].join()", {"text": "1,2,,K,3"}),
        ("a = 2", {"failure": "TypeError"}),
        ("function g() { return a }; const sleep = ms => new Promise(r => setTimeout(r, ms))", {}),
        ("let a = await sleep(1) ?? 5; g()", {"text": "5"}),
        ("import fs, {writeFileSync as w} from 'fs'\nw('m.mjs', 'export default 1')", {"stderr": ""}),
        ("w('c.js', 'exports.v = 2'); (await import('./m.mjs')).default + require('./c').v", {"text": "3"}),
        ("import {nothing} from 'fs'", {"failure": "SyntaxError"}),
        ("let let", {"failure": "SyntaxError"}),
        ("throw 1", {"failure": "Error"}),
        ("console.log(process.env.A)", {"env": {"A": "b=c"}, "stdout": "b=c\n"}),
        ("'A' in process.env", {"text": "false"}),
        (f"{ready} for (;;);", STOPPED),
        (f"await sleep(1); {ready} for (;;);", STOPPED),
        (f"await new Promise(() => setTimeout(() => {{ {ready} for (;;); }}))", STOPPED),
        (f"{ready} for (;;) await 0", STOPPED),
        (f"{ready} for (;;) {{ await sleep(5); n = 1 }}", STOPPED),
        ("n = 0; await sleep(30); n + a", {"text": "5", "stderr": ""}),
        ("require('child_process').execSync('ls /proc/self/fd | wc -l') + ''", {"text": "4\n"}),
        ("'x'.repeat(2 ** 25)", {"text": "[This result was left out: it is over 32 MiB.]"}),
    )
    assert "at f (cell-1:3:" in failed.error["traceback"] and "[eval]" not in failed.error["traceback"]
    assert "Error: late" in late.stderr
    assert value.results[0]["json"] == {"a": ["é"]}


def test_bash_keeps_its_state_through_errors_and_interrupts(check):
    failed = {"failure": "ExitStatus", "stdout": ""}
    missing, exited, *_ = check(
        "bash",
        ("true\nnonsense", failed),
        ("f() { for i in 1 2; do exit 3; echo no; done; }; f >/dev/null; echo no\necho no", failed),
        ("declare -A m=([k]=é); x=1; cd /tmp; g() { echo $x ${m[k]} $PWD; }", {}),
        ("printenv x A", {"env": {"x": "2", "A": "a\n'b"}, "stdout": "2\na\n'b\n"}),
        ("printenv x A || g", {"stdout": "1 é /tmp\n"}),
        ("if then", failed),
        ("echo 'open", failed),
        ("set -euo pipefail; false || true; h() { false; echo no; }; h; echo no", failed),
        ("set -e; (false; echo no); echo no", failed),
        ("false; (exit 4); echo $? $unset; exit; echo no", {"stdout": "4\n", "stderr": ""}),
        ("break", {}),
        ("read -r line; ls /proc/self/fd", {"stdout": "0\n1\n2\n3\n"}),
        ("echo READY; while :; do :; done; echo no", STOPPED),
        ("h() { while :; do sleep 99; echo no; done; }; echo READY; h\necho no", STOPPED),
        ("sleep 99 & echo READY; wait; echo no", STOPPED),
        ("echo READY; y=$(sleep 99); echo no", STOPPED),
        ("kill $!; g", {"stdout": "1 é /tmp\n"}),
    )
    assert "line 2: nonsense" in missing.stderr
    assert (missing.error["value"], exited.error["value"]) == ("127", "3")
