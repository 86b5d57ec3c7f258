"""What an agent builder does with E2B's own Python SDK, in whichever version runs this."""

import asyncio
import io
import urllib.request

from e2b import CommandExitException, PtySize, SandboxQuery, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox


def raised(kind, call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def commands(box):
    assert box.commands.run("echo $A $B; sudo whoami", envs={"B": "é"}).stdout == "a é\nroot\n"
    assert raised(CommandExitException, box.commands.run, "echo no >&2; exit 3").stderr == "no\n"
    raised(TimeoutException, box.commands.run, "sleep 60", timeout=0.3)
    cat = box.commands.run("cat", background=True, stdin=True)
    assert cat.pid in [process.pid for process in box.commands.list()]
    cat.disconnect()
    again = box.commands.connect(cat.pid)
    again.send_stdin("typed")
    again.close_stdin()
    assert (again.wait().stdout, box.commands.kill(cat.pid)) == ("typed", False)
    terminal, shown = box.pty.create(PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=99))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"30 99" in b"".join(shown)


def files(box):
    assert [box.files.make_dir("dir") for _ in range(2)] == [True, False]
    watch = box.files.watch_dir("dir")
    box.files.write_files(
        [{"path": 'dir/a "b"', "data": "one"}, {"path": "dir/c", "data": io.BytesIO(b"\xff")}]
    )
    assert {event.name for event in watch.get_new_events()} == {'a "b"', "c"}
    watch.stop()
    box.files.write("dir/z", "zipped", gzip=True, metadata={"by": "me"})
    assert box.files.rename("dir/z", "moved").metadata == {"by": "me"}
    assert [entry.size for entry in box.files.list("dir")] == [3, 1]
    assert box.files.read("dir/c", format="bytes") == b"\xff"
    assert urllib.request.urlopen(box.download_url("moved", use_signature_expiration=60)).read() == b"zipped"
    box.files.remove("dir")
    assert not box.files.exists("dir/c")


def interpreter(box):
    box.run_code("import pandas, matplotlib.pyplot as plt; x = 20")
    plot, frame = box.run_code("plt.plot([1, 2]); plt.show(); pandas.DataFrame({'a': [x]})").results
    assert plot.png.startswith("iVBOR") and plot.chart.type == "line" and "<table" in frame.html
    assert box.run_code("!echo $A\nprint('\u2028')").logs.stdout[-1].endswith("\u2028\n")
    assert "ZeroDivisionError" in box.run_code("1 / 0").error.traceback
    raised(TimeoutException, box.run_code, "while True: pass", timeout=0.5)
    assert box.run_code("import asyncio; await asyncio.sleep(0); x + 1").text == "21"
    context = box.create_code_context(cwd="/tmp")
    assert box.run_code("x", context=context).error.name == "NameError"
    box.remove_code_context(context)
    box.run_code("let y = 2", language="js")
    box.run_code("z=3", language="bash")
    assert box.run_code("await y", language="js").text == "2"
    assert box.run_code("echo $z", language="bash").logs.stdout == ["3\n"]


def lifecycle(box):
    with Sandbox.create("base", metadata={"a b": "c&d"}) as newer:
        pages = Sandbox.list(query=SandboxQuery(metadata={"a b": "c&d"}), limit=1)
        assert [pages.next_items()[0].sandbox_id for _ in range(2)] == [newer.sandbox_id, box.sandbox_id]
        assert not pages.has_next
        newer.files.write("kept", "yes")
        assert newer.pause() and not newer.is_running() and newer.get_info().state == "paused"
        [fork] = Sandbox.connect(newer.sandbox_id).fork()
        assert fork.files.read("kept") == "yes" and fork.kill()
    assert not newer.kill()
    before = box.get_info().end_at
    box.set_timeout(1000)
    assert box.get_info().end_at > before and box.get_metrics()[-1].mem_used > 10 << 20


async def asynchronous(sandbox_id):
    box, seen = await AsyncSandbox.connect(sandbox_id), asyncio.Queue()
    watch = await box.files.watch_dir("/tmp", on_event=seen.put_nowait)
    await box.commands.run("touch /tmp/new")
    assert (await seen.get()).name == "new" and (await box.run_code("x")).text == "20"
    await watch.stop()


with Sandbox.create(envs={"A": "a"}, metadata={"a b": "c&d"}) as sandbox:
    for part in (commands, files, interpreter, lifecycle):
        part(sandbox)
    asyncio.run(asynchronous(sandbox.sandbox_id))
print("done")
