"""`flashpan image pull`, from a real registry."""

import json
import random
import ssl
import subprocess

import pytest

from support.images import Blobs, busybox, member, tar, write
from support.registry import BASIC, PASSWORD, USER, Registry, front

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

LARGE = tar(member("large", random.Random(1).randbytes(3 << 20)))


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    registry = Registry(tmp_path_factory.mktemp("registry"))
    blobs = Blobs()
    foreign = blobs.image(tar(member("which", "foreign")), architecture="s390x")
    registry.push("team/foreign", blobs, blobs.index(foreign))
    registry.own = blobs.image(busybox(), LARGE, tar(member("which", "own")), Env=["FROM=config"])
    registry.index = blobs.index(foreign, registry.own)
    registry.push("team/app", blobs, registry.index)
    blobs = Blobs()
    registry.push(
        "team/zstd", blobs, blobs.image(busybox(), tar(member("which", "zstd")), compression="+zstd")
    )
    yield registry
    registry.close()


def docker_config(images, **config):
    return {"DOCKER_CONFIG": str(write(images.dir, {"config.json": json.dumps(config)}))}


def is_large(body):
    return len(body) > 3 << 20


def test_the_hosts_image_is_taken_from_an_index_with_dockers_credentials(images, registry):
    name = f"{registry.host}/team/app"
    assert "docker login" in images.refusal("pull", name, **docker_config(images))
    wrong = {registry.host: {"username": USER, "password": "guess"}}
    assert "401" in images.refusal("pull", name, **docker_config(images, auths=wrong))
    login = docker_config(images, auths={f"http://{registry.host}/v2/": {"auth": BASIC}})
    assert images.do("pull", name, **login).stdout.split() == [name, registry.own["digest"]]
    assert images.sh(f"{name}:latest", "cat /which; echo $FROM") == "ownconfig\n"


def test_a_credential_helper_is_asked_and_zstd_is_read(images, registry):
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper = images.file(
        f"#!/bin/sh\n[ \"$(cat)\" = {registry.host} ] && echo '{answer}'", "docker-credential-x"
    )
    helper.chmod(0o755)
    env = docker_config(images, credHelpers={registry.host: "x"})
    images.do("pull", f"{registry.host}/team/zstd", "--name", "z", PATH=f"{images.dir}:/usr/bin:/bin", **env)
    assert images.sh("z", "cat /which") == "zstd"


def test_what_cannot_be_pulled_is_named(images, registry):
    with front(registry) as open_:
        assert "only for linux/s390x" in images.refusal("pull", f"{open_.host}/team/foreign")
        assert "check the name and the tag" in images.refusal("pull", f"{open_.host}/team/app:nope")
    assert "no image name" in images.refusal("pull", "Not/A name")
    assert "shipped image" in images.refusal("pull", "base")


def test_a_second_pull_fetches_no_layer_again(images, registry):
    with front(registry) as open_:
        images.do("pull", f"{open_.host}/team/app")
        fetched = [path for path, _ in open_.seen if "/blobs/" in path]
        open_.seen.clear()
        images.do("pull", f"{open_.host}/team/app@{registry.index['digest']}")
    assert (len(fetched), [path for path, _ in open_.seen if "/blobs/" in path]) == (4, [])
    assert list(images.names().values()) == [registry.own["digest"]] * 2


@pytest.mark.parametrize("part", ["layer", "manifest", "index"])
def test_content_that_does_not_match_its_digest_is_refused(images, registry, part):
    def forge(request, body):
        if is_large(body) if part == "layer" else f"image.{part}.v1".encode() in body[:80]:
            return {"body": body[:-1] + b"!" if part == "layer" else body + b" "}

    with front(registry, forge) as forger:
        said = images.refusal("pull", f"{forger.host}/team/app@{registry.index['digest']}")
    assert "does not match that digest" in said


def test_failures_are_retried_and_a_cut_download_goes_on_from_where_it_stopped(images, registry):
    failed = set()

    def falter(request, body):
        if request.path not in failed:
            failed.add(request.path)
            return {"status": 503 if "blobs" in request.path else 429, "headers": {"Retry-After": 0}}
        if is_large(body):
            return {"body": body[: 1 << 20], "headers": {"Content-Length": len(body)}}

    with front(registry, falter) as shaky:
        images.do("pull", f"{shaky.host}/team/app", "--name", "app")
    assert [headers["Range"] for _, headers in shaky.seen if "Range" in headers] == [f"bytes={1 << 20}-"]
    with front(registry, lambda *_: {"status": 500, "headers": {"Retry-After": 0}}) as broken:
        assert "gave up after 5 attempts" in images.refusal("pull", f"{broken.host}/team/app")


def test_a_token_is_earned_with_the_credentials_and_follows_no_redirect(images, registry):
    def guard(request, _):
        key = request.headers["Authorization"]
        if request.path.startswith("/token?"):
            is_earned = key == f"Basic {BASIC}" and "repository%3Ateam%2Fapp%3Apull" in request.path
            return {"status": 200 if is_earned else 401, "body": b'{"token": "t0k"}'}
        if key != "Bearer t0k":
            challenge = f'Bearer realm="http://{request.server.host}/token",service="test"'
            return {"status": 401, "headers": {"WWW-Authenticate": challenge}}
        if "/blobs/" in request.path:
            return {"status": 307, "body": b"", "headers": {"Location": f"http://{store.host}{request.path}"}}

    with front(registry) as store, front(registry, guard) as hub:
        images.do("pull", f"{hub.host}/team/app", **docker_config(images, auths={hub.host: {"auth": BASIC}}))
    assert [headers["Authorization"] for _, headers in store.seen] == [None] * 4


def test_a_registry_that_it_is_sent_on_to_is_asked_for_its_own_token(images, registry):
    def guard(request, _):
        if request.path.startswith("/token?"):
            return {"status": 200, "body": b'{"token": "open"}'}
        if request.headers["Authorization"] != "Bearer open":
            return {"status": 401, "headers": {"WWW-Authenticate": f'Bearer realm="http://{far.host}/token"'}}

    def send_on(request, _):
        return {"status": 307, "body": b"", "headers": {"Location": f"http://{far.host}{request.path}"}}

    with front(registry, guard) as far, front(registry, send_on) as near:
        login = docker_config(images, auths={near.host: {"auth": BASIC}})
        images.do("pull", f"{near.host}/team/app", **login)
    assert {headers["Authorization"] for _, headers in far.seen} == {None, "Bearer open"}


def test_a_registry_with_tls_is_never_spoken_to_without(images, registry):
    certificate, key = images.dir / "certificate", images.dir / "key"
    making = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    making += f" -addext basicConstraints=CA:FALSE -out {certificate} -keyout {key}"
    subprocess.run(making.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with front(registry, tls=tls) as secure:
        arguments = "pull", f"{secure.host}/team/zstd", "--plain-http"
        assert "is not trusted" in images.refusal(*arguments)
        images.do(*arguments, SSL_CERT_FILE=str(certificate))


def test_a_dockerfile_pulls_the_image_that_it_starts_from(images, registry):
    with front(registry) as open_:
        images.do(*images.building(f"FROM {open_.host}/team/app\nRUN cp /which /copy"))
    assert images.sh("built", "cat /copy") == "own"
