# shellcheck shell=bash
# Shared by the scripts: installing what is missing, and building. Notices go to standard error.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
flashpan=$repo/target/release/flashpan
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 125
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    if ! command -v dpkg-query >/dev/null; then
        say "this is not Debian or Ubuntu, so it is up to you to have the equivalents of: $*"
        return
    fi
    local package installed missing=()
    installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || true)
    for package; do
        grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    # One unreachable third-party source should not stop the rest.
    as_root apt-get -qq update </dev/null >&2 || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 install \
        --no-install-recommends "${missing[@]}" </dev/null >&2 ||
        die "could not install ${missing[*]}; install them, then run this again"
}

need_rust() {
    local wanted have
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$repo/Cargo.toml")
    have=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
    if printf '%s\n' "$wanted" "${have:-0}" | sort -CV; then return; fi
    say "installing Rust, since $wanted or later is needed"
    if command -v rustup >/dev/null; then
        rustup toolchain install stable </dev/null >&2
    else
        need_packages curl ca-certificates
        curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
    fi
    export RUSTUP_TOOLCHAIN=stable
    PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
}

build() {
    need_packages gcc libc6-dev make mmdebstrap debian-archive-keyring gpg e2fsprogs uidmap \
        bc bison flex libelf-dev xz-utils
    need_rust
    local quiet=()
    if [[ -x $flashpan ]]; then quiet=(--quiet); else say "building Flashpan; this takes a few minutes"; fi
    (cd "$repo" && cargo build --release --locked --target-dir target "${quiet[@]}" </dev/null >&2) ||
        die "the build failed"
}

# Where Flashpan keeps its cache.
cache_dir() {
    realpath -m "${FLASHPAN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/flashpan}"
}
