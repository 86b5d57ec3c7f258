"""Prints the licences of all that is linked into the binary. Run it in the checkout."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

NOTICE = re.compile(r"(licen[cs]e|copying|copyright|notice|unlicense)([-_.].*)?", re.IGNORECASE)
C_LIBRARY = """\
The agent inside the binary is linked statically with the GNU C Library, under the LGPL 2.1 or later, and with
GCC's runtime, under the GPL 3 with the GCC Runtime Library Exception. The library is unmodified, from the
package {package} of {system}; `apt-get source glibc` there gives its source.
To link with another version, build Flashpan from its source on a host that has that version.
"""


def output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def linked_crates() -> list[dict[str, Any]]:
    """`cargo metadata` also lists what only tests, macros and unused features need, so the tree picks."""
    tree = output(
        *("cargo", "tree", "--locked", "--package=flashpan", "--package=flashpan-agent"),
        *("--edges=normal,no-proc-macro", "--prefix=none"),
    )
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    host = output("rustc", "--print=host-tuple").strip()
    metadata = output("cargo", "metadata", "--locked", "--format-version=1", f"--filter-platform={host}")
    crates = json.loads(metadata)["packages"]
    return [
        crate for crate in crates if crate["source"] and (crate["name"], f"v{crate['version']}") in linked
    ]


def notices_of(crate: dict[str, Any]) -> Iterator[str]:
    """At any depth, since C that a crate bundles has licences of its own."""
    for path in sorted(Path(crate["manifest_path"]).parent.rglob("*")):
        if NOTICE.fullmatch(path.name) and path.suffix != ".rs" and path.is_file():
            yield path.read_text(encoding="utf-8", errors="replace").strip()


class Text(HTMLParser):
    text = ""

    def handle_data(self, data: str) -> None:
        self.text += data


def standard_library() -> str:
    page = Text()
    sysroot = Path(output("rustc", "--print=sysroot").strip())
    page.feed(read(sysroot / "share/doc/rust/COPYRIGHT-library.html", "use a toolchain from rustup"))
    return re.sub(r"\n\s*\n", "\n\n", page.text).strip()


def c_library() -> str:
    files = ("/usr/share/doc/libc6/copyright", "/usr/share/common-licenses/LGPL-2.1")
    texts = [read(Path(file), "make the release on Debian or Ubuntu") for file in files]
    package = output(
        "dpkg-query", "--show", "--showformat=${Package} ${Version}\n", "libc6-dev"
    ).splitlines()[0]
    system = output("sh", "-c", '. /etc/os-release && printf %s "$PRETTY_NAME"')
    return "\n".join([C_LIBRARY.format(package=package, system=system), *texts])


def read(path: Path, cure: str) -> str:
    if not path.is_file():
        sys.exit(f"a release must carry the notices in {path}, which is missing; {cure}")
    return path.read_text(encoding="utf-8")


def section(title: str, text: str) -> None:
    sys.stdout.buffer.write(f"{'=' * 100}\n{title}\n{'=' * 100}\n\n{text}\n\n".encode())


def main() -> None:
    index, holders = [], defaultdict(list)
    for crate in linked_crates():
        name = f"{crate['name']} {crate['version']}"
        index.append(f"{name}: {crate['license']}")
        texts = dict.fromkeys(notices_of(crate))
        if not texts:
            authors = ", ".join(crate["authors"]) or "its authors"
            index[-1] += f" (by {authors}; its package has no licence file, see {crate['repository']})"
        for text in texts:
            holders[text].append(name)
    index.append("\nWhat is offered under either the GPL or a permissive licence is used under the latter.")
    section("The `flashpan` binary holds these crates, Rust's library and parts of glibc", "\n".join(index))
    for text, names in holders.items():
        section("\n".join(names), text)
    section("The Rust standard library", standard_library())
    section("The GNU C Library", c_library())


if __name__ == "__main__":
    main()
