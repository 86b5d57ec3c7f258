"""Uses one sandbox through E2B's own SDK before and after a restart, which happens while this waits."""

from e2b import Sandbox

box = Sandbox.create("base")
box.files.write("kept", "from before")
print("waiting", flush=True)
input()
assert box.is_running() and box.get_info().state == "running"
assert box.commands.run("cat kept").stdout == box.files.read("kept") == "from before"
box.kill()
print("done")
