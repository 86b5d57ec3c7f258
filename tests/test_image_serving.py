"""Images on a running server, and the store's upkeep."""

import json
import re
import socket

import pytest

from support.host import descendants, wait_until
from support.images import busybox, member, symlink, tar
from support.sandboxes import Box
from support.server import Server

pytestmark = [pytest.mark.only("container"), pytest.mark.native]


def version(text):
    return tar(member("version", text))


@pytest.mark.parametrize("change", ["replace", "remove"])
def test_a_running_sandbox_keeps_its_image_and_the_old_pool_retires(images, target, account, change):
    images.add("app", version("one"))
    old, code = images.tree("app"), "echo ready; sleep 3; cat /version"
    with Server(target, "--pool", "2", account=account) as server:
        wait_until(lambda: len(descendants(server.process.pid)) >= 7)
        idle = descendants(server.process.pid)
        with server.stream(code, language="sh", image="app") as events:
            assert next(events)["data"] == "ready\n"
            if change == "replace":
                images.add("app", version("two"))
                assert server.bash("cat /version", image="app") == "two"
            images.do("remove", "app")
            assert old.exists() and server.refusal(image="app")[1] == "unknown_image"
            assert list(events)[-1]["stdout"] == "ready\none"
        wait_until(lambda: not old.exists() and descendants(server.process.pid) == idle)
        assert images.blobs() == set()


def test_a_sandbox_can_be_stored_after_its_image_has_been_removed(images, target, account):
    images.add("app", version("one"))
    with Server(target, "--pool", "0", account=account) as server, Box(server, templateID="app") as box:
        assert box.transfer("/workspace/own", b"written")[0] == 200
        images.do("remove", "app")
        assert images.blobs() == set()
        box.pause(memory=False)
        box.resume()
        assert [box.transfer(path)[1] for path in ("/version", "/workspace/own")] == [b"one", b"written"]


def test_an_image_names_its_memory_and_a_ceiling_holds_it(images, target, account):
    images.add("large", Labels={"flashpan.memory_mib": "512"})
    images.add("plain")
    fill = {"code": "dd if=/dev/zero of=/dev/null bs=400M count=1", "language": "sh"}
    with Server(target, "--pool", "0", account=account) as server:
        assert [server.execute(**fill, image=name)["status"] for name in ("large", "plain")] == [
            "ok",
            "memory_limit",
        ]
    with Server(target, "--pool", "0", account=account, config="ceilings.limits.memory_mib = 300") as server:
        assert server.execute(**fill, image="large")["status"] == "memory_limit"


def test_a_policy_holds_in_an_images_own_working_directory(images, target, account):
    images.add("app", tar(member("usr/app/secret", "s"), symlink("app", "usr/app")), WorkingDir="/app")
    data = account.make_dir("data")
    config = f"ceilings.policy.filesystem.read_write = ['{data}']"
    code = (
        "cat secret /workspace/secret /usr/app/secret; echo x >out/new; touch in/no && echo wrote; touch own"
    )
    shares = {"read_write": [f"{data}:out"], "read_only": [f"{data}:in"], "blocked": ["/workspace/secret"]}
    with Server(target, "--pool", "0", account=account, config=config) as server:
        assert server.bash(f"mkdir in out; {code}", image="app") == "ssswrote\n"
        policy = {"filesystem": shares, "commands": {"allow": ["cat"]}}
        assert server.bash(code, image="app", policy=policy) == ""
    assert [path.name for path in data.iterdir()] == ["new"]


@pytest.fixture
def lean(account, images):
    """Variables for a cache that has `base` and no other shipped image."""
    cache = account.make_dir("lean")
    [base] = [
        image for image in json.loads(images.do("list", "--json").stdout)["images"] if image["name"] == "base"
    ]
    for section, pattern in [("shipped", "base-*"), ("images", f"{base['digest'][7:19]}-*")]:
        (cache / "v1" / section).mkdir(parents=True)
        for entry in account.cache.glob(f"v1/{section}/{pattern}/"):
            (cache / "v1" / section / entry.name).symlink_to(entry)
    return {"FLASHPAN_CACHE": str(cache)}


def state_of(server, language):
    return next(
        entry["state"] for entry in server.get("/languages").json["languages"] if entry["name"] == language
    )


def test_a_server_answers_at_once_that_an_image_is_missing_or_being_built(target, account, lean):
    account.cache = account.dir / "lean"
    with Server(
        target, "--pool", "0", account=account, config="images.build_missing = false", **lean
    ) as server:
        status, code, message = server.refusal(language="go")
        assert (status, code) == (503, "image_unavailable") and "flashpan image build polyglot" in message
        assert [state_of(server, name) for name in ("go", "python")] == ["missing", "ready"]

    # A mirror that never answers holds the build at its first download.
    with socket.create_server(("127.0.0.1", 0)) as mirror:
        url = f"http://127.0.0.1:{mirror.getsockname()[1]}/debian"
        env = {**lean, "FLASHPAN_DEBIAN_MIRROR": url, "no_proxy": "127.0.0.1"}
        with Server(target, "--pool", "0", account=account, **env) as server:
            answer = server.request({"code": "", "language": "go"})
            assert (answer.status, answer.json["error_code"]) == (503, "image_preparing")
            assert "polyglot is being built" in answer.json["message"] and answer.headers["Retry-After"]
            assert (state_of(server, "go"), server.output("print(1)")) == ("preparing", "1\n")
            mirror.settimeout(60)
            mirror.accept()[0].close()
            mirror.close()
            wait_until(lambda: server.refusal(language="go")[1] == "image_unavailable", 90)
            assert "building the polyglot image failed" in server.refusal(language="go")[2]


def test_prune_keeps_named_images_and_removes_the_rest(images, account, flashpan):
    account.cache = account.make_dir("own-cache")
    images.flashpan = lambda *args, **env: flashpan(*args, FLASHPAN_CACHE=str(account.cache), **env)
    images.do("import", images.file(busybox()), "--name", "small")
    kept = images.blobs(), images.trees()
    images.do(*images.building("FROM small\nRUN echo x >/x"))
    images.do("remove", images.names()["built"][7:19])
    (account.cache / "v1/images/left-by-a-crash.partial").mkdir()
    assert images.blobs() > kept[0]
    images.do("prune")
    assert (images.blobs(), images.trees()) == kept and images.sh("small", "echo ok") == "ok\n"
    assert "unknown image" in images.refusal("remove", "small", "typo")
    assert re.search(r"^polyglot .* not built\n(.*\n)*small +\w{12} ", images.do("list").stdout, re.MULTILINE)


def test_a_store_from_a_newer_flashpan_or_a_damaged_one_is_left_alone(images, account):
    images.add("app")
    index = account.home / "images/index.json"
    text, blobs = index.read_text(), images.blobs()
    for changed, cause in [(text.replace('version": "2"', 'version": "3"'), "newer"), (text[:50], "damaged")]:
        index.write_text(changed)
        ran = images.attempt("import", images.file(busybox()))
        assert (ran.returncode, index.read_text(), images.blobs()) == (
            125,
            changed,
            blobs,
        ) and cause in ran.stderr
    index.write_text(text)
