"""The configuration file. How defaults and ceilings combine has unit tests."""

import re

import pytest

from support.host import REPO
from support.server import Server

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

SECRET = "[[secrets]]\nhost = 'a.test'\nheader = 'X-Key'\n"
WRONG = {
    "not TOML": ("\n[defaults", "line 2"),
    "unknown table": ("[celings]", "`celings`"),
    "unknown field": ("[ceilings.limits]\nram = 1", "`memory_mib`"),
    "out of range": ("ceilings.timeout = 0", "in `ceilings`"),
    "defaults over ceilings": ("defaults.policy.network.allow = ['a.test']", "ceilings.policy.network.allow"),
    "missing root": ("ceilings.policy.filesystem.read_only = ['/no/such']", "/no/such"),
    "bad pattern": ("output.redact = ['(']", "output.redact"),
    "secret without a source": (SECRET, "exactly one"),
    "secret from an unset variable": (SECRET + "env = 'UNSET'", "$UNSET"),
    "secret that is no string": (SECRET + "value = 12345678901", "expected a string"),
    "secret in place of a table": ("secrets = ['sk-12345678901']", "line 1"),
    "secret without quotes": (SECRET + "value = sk-12345678901", "line 4"),
    "language without a command": ("languages.x = { file = 'a' }", "`run`"),
    "language with a wrong placeholder": ("languages.x = { file = 'a', run = ['{heap_mb}'] }", "{heap_mib}"),
    "missing runtime": ("container.runtime = 'no-such'", "no-such"),
    "missing authority": ("proxy.ca_file = 'no-such.pem'", "no-such.pem"),
    "profile that is not loaded": ("confinement.apparmor_profile = 'no-such'", "AppArmor"),
    "label that is not known": ("confinement.selinux_label = 'no:such:label'", "SELinux"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_configuration_stops_the_server_and_says_why(flashpan, case):
    config, cause = WRONG[case]
    ran = flashpan("serve", "--listen", "127.0.0.1:0", "--tier", "container", config=config)
    assert ran.returncode == 125 and cause in ran.stderr and "12345678901" not in ran.stderr, ran.stderr


def test_the_documented_example_gives_defaults_and_ceilings(target, account):
    example = re.search(r"```toml\n(.*?)```", (REPO / "docs/configuration.md").read_text(), re.DOTALL)[1]
    for name in re.findall(r'"/srv/(\w+)"', example):
        example = example.replace(f"/srv/{name}", str(account.make_dir(name)))
    with Server(
        target,
        "--pool",
        "0",
        account=account,
        config="\ufeff" + example.replace("\n", "\r\n"),
        API_KEY="0123456789",
    ) as server:
        result = server.execute("print(open('/etc/passwd') and 'ran')", timeout=None)
        receipt = server.get(f"/receipts/{result['id']}").json
        assert (result["stdout"], receipt["limits"]["timeout_ms"], receipt["policy"]["blocked"]) == (
            "ran\n",
            10_000,
            ["/etc/apt"],
        )
        status, code, message = server.refusal(timeout=121)
        assert (status, code) == (403, "ceiling_exceeded") and "`ceilings.timeout`" in message


def test_an_unconfigured_server_lets_requests_allow_and_share_nothing(target):
    with Server(target, "--pool", "0") as server:
        for policy in [{"network": {"allow": ["a.test"]}}, {"level": "light"}]:
            status, _, message = server.refusal(policy=policy)
            assert status == 403 and "--allow-internet" in message
        assert server.refusal(policy={"filesystem": {"read_only": ["/etc"]}})[0] == 403


def test_a_root_that_holds_flashpans_keys_does_not_expose_them(target, account):
    data = account.make_dir("data")
    with Server(
        target,
        "--pool",
        "0",
        account=account,
        config=f"ceilings.policy.filesystem.read_only = ['{account.dir}']",
    ) as server:
        paths = [data, account.dir, account.home / "api-key", account.dir / "config.toml"]
        assert [server.refusal(policy={"filesystem": {"read_only": [str(path)]}})[0] for path in paths] == [
            200,
            403,
            403,
            403,
        ]


def test_moving_a_share_does_not_unblock_what_the_operator_blocked(target, account):
    data = account.make_dir("data")
    (account.make_dir("data/hidden") / "key").write_text("secret")
    (data / "open").write_text("public")
    (data / "link").symlink_to("hidden")
    config = f"ceilings.policy.filesystem = {{ read_only = ['{data}'], blocked = ['{data}/hidden'] }}"
    with Server(target, "--pool", "0", account=account, config=config) as server:
        policy = {"filesystem": {"read_only": [f"{data}:d"]}}
        assert server.bash("cat d/open d/hidden/key d/link/key; true", policy=policy) == "public"
        assert server.refusal(policy={"filesystem": {"read_only": [f"{data}/link:d"]}})[0] == 403
