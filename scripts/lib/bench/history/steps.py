"""This module has the steps of a history, and the seeded order in which they are taken."""

import json
import signal
import time

from ..server import LongLivedSandbox
from . import model
from .client import PATHS, BrokenPromise, HistoryClient, Tracked, content_of
from .host import IMAGE, HistoryHost
from .model import Files, State, Status

NO_FILES: Files = (0,) * len(PATHS)
SNAPSHOT_NAMES = ("one", "two")
MAX_SANDBOXES = 4
# No sandbox reaches this timeout by itself.
LONG = 36_000
JOB = "".join(
    json.dumps(row) + "\n"
    for row in [
        {"options": {"timeout": 600}},
        {"problem": {"task_id": "any", "tests": "assert True"}},
        *({"sample": {"task_id": "any", "completion": f"assert {number}"}} for number in (1, 0, 1)),
    ]
).encode()


class History(HistoryClient):
    """A `History` is a sequence of steps on one home."""

    def __init__(self, host: HistoryHost, seed: int) -> None:
        super().__init__(host, seed)
        # These are the files that each snapshot may hold. None means that it may not exist.
        self.snapshots: dict[str, set[Files | None]] = {name: {None} for name in SNAPSHOT_NAMES}
        self.receipts: list[str] = []
        self.jobs: list[str] = []
        self.version = 0

    def play_round(self, has_programs: bool = True) -> None:
        """Takes every kind of step at least once, in a seeded order."""
        steps = [self.create, self.write, self.write, self.write, self.pause, self.resume, self.snapshot]
        steps += [self.restore, self.fork, self.time_out, self.delete, self.stop, self.kill, self.fill_disk]
        steps += [self.run, self.submit] if has_programs else []
        self.chance.shuffle(steps)
        with self.explaining():
            for step in steps:
                step()

    def play_kills(self, count: int) -> None:
        """Kills the server this many times, with a write before each."""
        with self.explaining():
            for _ in range(count):
                self.write()
                self.kill()

    def read_everything_back(self) -> None:
        """Checks all that the promise covers after a last kill, and then the audit log."""
        with self.explaining():
            self.kill_now()
            self.restart()
            self.read_back(share=1)
            for tracked in list(self.sandboxes):
                self.delete_one(tracked)
            for name in SNAPSHOT_NAMES:
                self.restore_one(name)
            for receipt in self.receipts:
                self.check_receipt(receipt)
            self.host.cli("audit", "verify")

    def read_back(self, share: float) -> None:
        """Reads a share of the sandboxes and jobs. The others meet the next fault untouched."""
        for tracked in self.sandboxes:
            if self.chance.random() < share:
                if tracked.has_status("paused"):
                    self.resume_one(tracked)
                self.check_files(tracked)
        for job in [job for job in self.jobs if self.chance.random() < share]:
            answer = self.server.exchange("GET", f"{job}/results", headers={"Accept": "application/x-ndjson"})
            if [json.loads(row).get("passed") for row in answer.content.splitlines()] != [True, False, True]:
                raise BrokenPromise(f"the results of {job} are {answer}")
            self.call("delete job", "DELETE", job)
            self.jobs.remove(job)

    def pick(self, status: Status) -> Tracked:
        """Returns a sandbox that has this status, after making one if there is none."""
        self.check_statuses()
        while not (suitable := [tracked for tracked in self.sandboxes if tracked.has_status(status)]):
            # What is done to prepare a step is not the place for that step's fault.
            kills_during, self.kills_during = self.kills_during, None
            self.host.free_disk()
            if status == "paused":
                self.pause()
            elif self.sandboxes:
                self.resume()
            else:
                self.create()
            self.kills_during = kills_during
        return self.chance.choice(suitable)

    def make_room(self, keep: Tracked | None = None) -> None:
        """Deletes a sandbox if there are as many as a history may have."""
        self.check_statuses()
        if len(self.sandboxes) >= MAX_SANDBOXES:
            self.delete_one(
                self.chance.choice([tracked for tracked in self.sandboxes if tracked is not keep])
            )

    def track(self, about: dict[str, str], files: set[Files], pauses_at_timeout: set[bool]) -> Tracked:
        """Starts following a new sandbox, which has no stored copy."""
        possible = {State("running", one, None, pauses) for one in files for pauses in pauses_at_timeout}
        self.sandboxes.append(Tracked(LongLivedSandbox(self.server, about), possible))
        return self.sandboxes[-1]

    def create(self) -> None:
        """Creates a sandbox, with or without `autoPause`."""
        self.make_room()
        auto_pause = self.chance.random() < 0.3
        fields = {"templateID": IMAGE, "timeout": LONG, "autoPause": auto_pause}
        if answer := self.call("create", "POST", "/v2/sandboxes", fields):
            self.track(answer.json(), {NO_FILES}, {auto_pause})

    def write(self) -> None:
        """Uploads a new version of a file."""
        tracked, index = self.pick("running"), self.chance.randrange(len(PATHS))
        self.version += 1
        path, content = f"/files?path={PATHS[index]}", content_of(self.version)
        answer = self.call("write", "POST", path, content, tracked.sandbox.headers)
        tracked.apply(lambda state: model.written(state, index, self.version), is_certain=answer is not None)

    def pause(self) -> None:
        """Pauses a sandbox."""
        tracked = self.pick("running")
        answer = self.call("pause", "POST", f"{tracked.sandbox.route}/pause", {})
        tracked.apply(model.paused, is_certain=answer is not None)

    def resume(self) -> None:
        """Resumes a sandbox."""
        self.resume_one(self.pick("paused"))

    def resume_one(self, tracked: Tracked) -> None:
        """Resumes this sandbox."""
        answer = self.call("resume", "POST", f"{tracked.sandbox.route}/connect", {"timeout": LONG})
        tracked.apply(model.resumed, is_certain=answer is not None)

    def snapshot(self) -> None:
        """Takes a snapshot, which replaces any of the same name."""
        tracked, name = self.pick("running"), self.chance.choice(SNAPSHOT_NAMES)
        answer = self.call("snapshot", "POST", f"{tracked.sandbox.route}/snapshots", {"name": name})
        earlier = set() if answer else self.snapshots[name]
        self.snapshots[name] = earlier | {state.files for state in tracked.possible}

    def restore(self) -> None:
        """Starts a sandbox from a snapshot."""
        self.restore_one(self.chance.choice(SNAPSHOT_NAMES))

    def restore_one(self, name: str) -> None:
        """Starts a sandbox from this snapshot, and checks what it holds."""
        self.make_room()
        fields = json.dumps({"templateID": name, "timeout": LONG}).encode()
        answer = self.server.exchange("POST", "/v2/sandboxes", fields)
        self.note("restore", f"{name}: {answer.status}")
        if answer.status == 201:
            files = {one for one in self.snapshots[name] if one is not None}
            self.snapshots[name] = {self.check_files(self.track(answer.json(), files, {False}))}
        elif answer.status in (400, 404) and None in self.snapshots[name]:
            self.snapshots[name] = {None}
        else:
            raise BrokenPromise(f"the snapshot {name} gives {answer}")

    def fork(self) -> None:
        """Copies a running sandbox."""
        tracked = self.pick("running")
        self.make_room(keep=tracked)
        answer = self.call("fork", "POST", f"{tracked.sandbox.route}/fork", {"timeout": LONG})
        about = answer and answer.json()[0].get("sandbox")
        if about:
            # Nothing is promised about which lifecycle a copy gets.
            self.track(about, {state.files for state in tracked.possible}, {False, True})
        elif answer and not self.host.is_disk_full:
            raise BrokenPromise(f"the fork failed: {answer}")

    def time_out(self) -> None:
        """Lets a sandbox's time run out."""
        tracked = self.pick("running")
        self.call("timeout", "POST", f"{tracked.sandbox.route}/timeout", {"timeout": 0})
        deadline = time.monotonic() + 300
        while self.status_of(tracked) == "running" and time.monotonic() < deadline:
            time.sleep(0.01)
        tracked.apply(model.timed_out)

    def delete(self) -> None:
        """Kills a running or a paused sandbox."""
        self.delete_one(self.pick(self.chance.choice(["running", "paused"])))

    def delete_one(self, tracked: Tracked) -> None:
        """Kills this sandbox."""
        answer = self.call("delete", "DELETE", tracked.sandbox.route)
        tracked.apply(model.deleted, is_certain=answer is not None)

    def run(self) -> None:
        """Runs a program, whose receipt must then last."""
        if answer := self.call("run", "POST", "/execute", {"code": "print(1)", "timeout": 600}):
            self.receipts.append(answer.json()["id"])

    def submit(self) -> None:
        """Submits a job, which must then get the right results."""
        if answer := self.call("submit", "POST", "/jobs", JOB):
            self.jobs.append(f"/jobs/{answer.json()['id']}")

    def stop(self) -> None:
        """Sends SIGTERM. Only a full disk excuses not storing a sandbox, which must then be named."""
        self.pick("running")
        started = time.monotonic()
        self.host.send_signal(signal.SIGTERM)
        if self.kills_during == "stop":
            with self.killing_during("stop"):
                self.note("stop", "cut off")
            for tracked in self.sandboxes:
                tracked.apply(model.stopped, is_certain=False)
            return
        code, log = self.host.wait(), self.server.log.read_text()
        self.seconds["stop"] = time.monotonic() - started
        self.note("stop", f"exit code {code}")
        running = [tracked for tracked in self.sandboxes if tracked.has_status("running")]
        unstored = [tracked for tracked in running if code and tracked.sandbox.id in log]
        if code and not (self.host.is_disk_full and unstored):
            raise BrokenPromise(f"the server exited with {code}")
        for tracked in self.sandboxes:
            tracked.apply(model.stopped, is_certain=tracked not in unstored)
            if tracked in unstored:
                tracked.apply(model.crashed)
        self.start_again()

    def kill(self) -> None:
        """Kills the server during a call, or while it stops."""
        steps = [self.create, self.write, self.pause, self.pause, self.resume, self.snapshot, self.fork]
        step = self.chance.choice([*steps, self.delete, self.stop])
        self.make_room()
        self.kills_during = step.__name__
        step()
        self.restart()
        self.read_back(share=0.3)

    def restart(self) -> None:
        """Follows a kill, and starts the next server."""
        self.note("kill", f"exit code {self.host.wait()}")
        for tracked in self.sandboxes:
            tracked.apply(model.crashed)
        self.start_again()

    def start_again(self) -> None:
        """Starts the next server, with room on its disk, and checks what it has."""
        self.server.connection.close()
        self.host.free_disk()
        self.server = self.host.start()
        self.check_statuses()
        for receipt in self.receipts[-2:]:
            self.check_receipt(receipt)

    def fill_disk(self) -> None:
        """Takes a step while the home's disk has little room or none."""
        step = self.chance.choice([self.pause, self.pause, self.snapshot, self.stop, self.kill])
        self.write()
        self.host.fill_disk(room_bytes=self.chance.choice([0, 4096, 16_384, 200_000]))
        self.note("full disk")
        step()
        self.host.free_disk()
        self.check_statuses()
        self.read_back(share=0.3)
