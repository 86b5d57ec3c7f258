"""One image, built from a Dockerfile, on every target that has images."""

import pytest

from support.host import SCALE, wait_until
from support.server import Server

DOCKERFILE = """
FROM small
RUN rm /bin/ls && echo 'app:x:1234:4321::/srv/app:/bin/sh' >/etc/passwd && echo built as $(id -u) >/note
ENV GREETING=hello
USER app
WORKDIR /opt/app
COPY data .
"""


@pytest.mark.needs("image")
def test_a_built_image_runs_with_its_configuration_and_retires_once_it_is_removed(images, account, target):
    images.add("small")
    digest = images.do(*images.building(DOCKERFILE, files={"data": "copied\n"})).stdout.split()[1]
    look = "cat /note data /workspace/given; echo $GREETING $(id -u):$(id -g) $PWD"
    look += "; test -e /bin/ls || cp data out"
    request = {"language": "sh", "files": [{"path": "given", "content": "given\n"}], "collect": ["out"]}

    def remnants():
        sections = ("images", "disks", "snapshots")
        return {
            section for section in sections for path in images.trees(section) if digest[7:19] in path.name
        }

    with Server(target, "--pool", "0", "--allow-tier", "container", account=account) as server:
        for tier in {target.tier, "container"}:
            wait_until(lambda tier=tier: server.refusal(image=digest, tier=tier, **request)[0] != 503, 60)
            result = server.execute(look, image=digest, tier=tier, timeout=30 * SCALE, **request)
            assert result["stdout"] == "built as 0\ncopied\ngiven\nhello 1234:4321 /opt/app\n", result
            assert [file["content"] for file in result["files"]] == ["copied\n"]
            assert server.get(f"/receipts/{result['id']}").json["image"] == {
                "name": "built",
                "digest": digest,
            }
        assert remnants() == ({"images", "disks", "snapshots"} if target.tier == "vm" else {"images"})
        images.do("remove", "built")
        wait_until(lambda: not remnants())
        assert server.refusal(image=digest, **request)[:2] == (400, "unknown_image")
