"""Builds verify Debian's archive against pinned keys, whatever the host has. See images/debian-archive.sh."""

import functools
import http.server
import os
import subprocess
import threading

import pytest

from support.host import IS_ROOT, REPO, SCALE

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

WRAPPER = (REPO / "images/debian-archive.sh").read_text()
FETCH = """mmdebstrap --simulate --mode=root --variant=extract --include=hostname \
    --aptopt='APT::Sandbox::User "root"' trixie tree ${FLASHPAN_DEBIAN_MIRROR:+"$FLASHPAN_DEBIAN_MIRROR"}"""

# As on Ubuntu 22.04, apt trusts no key of Debian's, and Debian's keyring has only those of older releases.
OLD_KEYRING = """
cp /usr/share/keyrings/debian-archive-removed-keys.gpg old.gpg || : >old.gpg
mount -t tmpfs none /etc/apt/trusted.gpg.d
mount -t tmpfs none /usr/share/keyrings
cp old.gpg /usr/share/keyrings/debian-archive-keyring.gpg
[ ! -e /etc/apt/trusted.gpg ] || mount --bind old.gpg /etc/apt/trusted.gpg
"""
NO_GPG = "[ ! -e /usr/bin/gpg ] || mount --bind /dev/null /usr/bin/gpg\n"

needs_root = pytest.mark.skipif(not IS_ROOT, reason="it needs root to change a mount namespace of its own")


def run_script(text, directory, **env):
    directory.mkdir()
    return subprocess.run(
        ["unshare", "--mount", "sh", "-euc", text],
        cwd=directory,
        env={**os.environ, "LC_ALL": "C", **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300 * SCALE,
    )


@needs_root
@pytest.mark.parametrize("host", [OLD_KEYRING, OLD_KEYRING + NO_GPG], ids=["with gpg", "without gpg"])
def test_a_host_whose_keyring_is_too_old_verifies_the_archive(tmp_path, host):
    plain = run_script(host + FETCH, tmp_path / "plain")
    assert plain.returncode != 0 and "is not signed" in plain.stdout, plain.stdout
    wrapped = run_script(host + WRAPPER + FETCH, tmp_path / "wrapped")
    assert wrapped.returncode == 0, wrapped.stdout
    assert not (tmp_path / "wrapped/archive-keys").exists()


@needs_root
def test_an_archive_that_debian_has_not_signed_is_refused(tmp_path):
    release = tmp_path / "mirror/dists/trixie/Release"
    release.parent.mkdir(parents=True)
    release.write_text("Suite: stable\nCodename: trixie\nComponents: main\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        env = {"FLASHPAN_DEBIAN_MIRROR": f"http://127.0.0.1:{mirror.server_port}", "no_proxy": "127.0.0.1"}
        ran = run_script(WRAPPER + FETCH, tmp_path / "build", **env)
        mirror.shutdown()
    assert ran.returncode != 0 and "is not signed" in ran.stdout, ran.stdout


def test_an_image_build_uses_the_pinned_keys(flashpan, account, tmp_path):
    stand_in = account.make_dir("bin") / "mmdebstrap"
    stand_in.write_text('#!/bin/sh\necho "$1"\nhead -n 1 "${1#--keyring=}"\nexit 1\n')
    stand_in.chmod(0o755)
    path = f"{stand_in.parent}:{os.environ['PATH']}"
    ran = flashpan("setup", "--tier", "container", FLASHPAN_CACHE=str(tmp_path), PATH=path)
    assert ran.returncode == 125 and "BEGIN PGP PUBLIC KEY BLOCK" in ran.stderr, ran.stderr
