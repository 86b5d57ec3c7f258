# shellcheck shell=bash
# Functions that the scripts share, for getting missing tools and for building. Notices go to standard error.
#
# A package is installed only if Flashpan's build or a sandbox needs it in the system's own directories, and if it starts
# and replaces nothing (`need_packages`). Every other tool is unpacked under target/ (`need_programs`).

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
flashpan=$repo/target/release/flashpan
# One directory for each unpacked package, and their programs in bin/. tests/support/tools.py knows this layout too.
unpacked=$repo/target/unpacked
PATH=$unpacked/bin:$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 125
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Succeeds on Debian and its derivatives. Elsewhere it tells the user which packages to find equivalents of.
has_apt() {
    command -v apt-get >/dev/null && command -v dpkg-query >/dev/null && return
    say "this is not Debian or Ubuntu, so it is up to you to have the equivalents of: $*"
    return 1
}

# Refreshes apt's package lists, at most once in a script.
update_package_lists() {
    [[ -z ${package_lists_are_fresh:-} ]] || return 0
    # One unreachable third-party source should not stop the rest.
    as_root apt-get -qq update </dev/null >&2 || true
    package_lists_are_fresh=1
}

# Installs those of the named Debian packages that are missing. It fails rather than remove another package.
need_packages() {
    has_apt "$@" || return 0
    local package installed missing=()
    installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || true)
    for package; do
        grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    update_package_lists
    # If a dependency has to be upgraded, its configuration stays, and Ubuntu's needrestart restarts no service for it.
    as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get -qq install \
        --no-remove --no-upgrade --no-install-recommends \
        -o DPkg::Lock::Timeout=600 -o DPkg::Options::=--force-confold "${missing[@]}" </dev/null >&2 ||
        die "could not install ${missing[*]}; install them, then run this again"
}

# Extracts a package into a directory, with the dependencies that this host lacks. None of their scripts runs.
# Usage: extract_package PACKAGE DIR
extract_package() {
    local package=$1 dir=$2 plan versions archive link
    plan=$(LC_ALL=C apt-get --simulate --reinstall --no-install-recommends install "$package") ||
        die "apt cannot provide $package"
    # A line is `Inst NAME [OLD] (NEW ...)`. The C library must stay the one that matches the host's loader.
    mapfile -t versions < <(sed -nE '/^Inst libc6[ :]/d; s/^Inst (\S+) (\[\S+\] )?\((\S+) .*/\1=\3/p' <<<"$plan")
    mkdir -p "$dir/archives"
    # Apt's own unprivileged user could not write here.
    (cd "$dir/archives" && apt-get -qq -o "APT::Sandbox::User=$(id -un)" download "${versions[@]}" </dev/null >&2) ||
        die "could not download $package"
    for archive in "$dir"/archives/*.deb; do
        dpkg-deb --extract "$archive" "$dir"
    done
    rm -r "$dir/archives"
    # An absolute link between the package's files would lead to the host's instead.
    while read -r link; do
        [[ ! -e $dir$(readlink "$link") ]] || ln -sfnr "$dir$(readlink "$link")" "$link"
    done < <(find "$dir" -lname '/*')
    chmod -R a+rX,ug-s "$dir"
}

# Puts an unpacked package's program in $unpacked/bin. Paths are relative, so that the directory can be copied.
# Usage: expose_program PACKAGE PROGRAM
expose_program() {
    local package=$1 program=$2 path dir libraries=
    path=$(cd "$unpacked" && compgen -G "$package/*bin/$program" || compgen -G "$package/usr/*bin/$program") ||
        die "the package $package has no $program"
    # A program may be in both bin and sbin.
    path=${path%%$'\n'*}
    for dir in "$unpacked/$package"/{,usr/}lib/*-linux-gnu; do
        if compgen -G "$dir/*.so*" >/dev/null; then libraries+=":\$top/${dir#"$unpacked"/}"; fi
    done
    rm -f "$unpacked/bin/$program"
    if [[ -z $libraries ]]; then
        # A link costs nothing to run, which matters to the benchmarks' baselines.
        ln -s "../$path" "$unpacked/bin/$program"
        return
    fi
    cat >"$unpacked/bin/$program" <<WRAPPER
#!/bin/sh
top=\${0%/*}/..
LD_LIBRARY_PATH="${libraries#:}" exec "\$top/$path" "\$@"
WRAPPER
    chmod 755 "$unpacked/bin/$program"
}

# Puts programs of a Debian package on PATH without installing it.
# Usage: unpack_programs PACKAGE PROGRAM...
unpack_programs() {
    local package=$1 program
    has_apt "$package" || return 0
    [[ -d $unpacked/$package ]] || update_package_lists
    mkdir -p "$unpacked/bin"
    chmod 755 "$unpacked" "$unpacked/bin"
    (
        # Two labs may start at once.
        flock 9
        if [[ ! -d $unpacked/$package ]]; then
            say "unpacking $package under target/"
            rm -rf "$unpacked/$package.partial"
            extract_package "$package" "$unpacked/$package.partial"
            mv "$unpacked/$package.partial" "$unpacked/$package"
        fi
        for program in "${@:2}"; do
            expose_program "$package" "$program"
        done
    ) 9<"$unpacked"
    hash -r
}

# Unpacks a Debian package, unless the named programs are all on PATH already.
# Usage: need_programs PACKAGE PROGRAM...
need_programs() {
    hash "${@:2}" 2>/dev/null || unpack_programs "$@"
}

# Provides a BusyBox that needs no libraries. Ubuntu's and Debian's usual one does.
need_static_busybox() {
    local busybox
    if ! busybox=$(command -v busybox) || ldd "$busybox" &>/dev/null; then
        unpack_programs busybox-static busybox
    fi
}

is_rust_new_enough() {
    local version
    version=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
    printf '%s\n' "$1" "${version:-0}" | sort -CV
}

# Provides a Rust that can build Flashpan. The user's toolchains, and their choice of a default, stay as they are.
need_rust() {
    local oldest
    oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$repo/Cargo.toml")
    is_rust_new_enough "$oldest" && return
    # A rustup of our own, since the user's would update their `stable` or make the new toolchain their default.
    export RUSTUP_HOME=$repo/target/rust/rustup RUSTUP_TOOLCHAIN=stable
    PATH=$repo/target/rust/bin:$PATH
    hash -r
    [[ -d $RUSTUP_HOME ]] && is_rust_new_enough "$oldest" && return
    say "installing Rust under target/, since $oldest or later is needed"
    need_packages curl ca-certificates
    curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs |
        CARGO_HOME=$repo/target/rust RUSTUP_INIT_SKIP_PATH_CHECK=yes sh -s -- -y --no-modify-path \
            --default-toolchain stable --profile minimal --component clippy,rustfmt >&2 ||
        die "could not install Rust; install $oldest or later, then run this again"
    hash -r
}

# Provides what is needed to compile Flashpan and to build its images.
need_build_tools() {
    need_packages gcc libc6-dev make mmdebstrap uidmap
    need_rust
}

# Provides what Flashpan needs to build the guest kernel and the disks of microVMs.
need_vm_build_tools() {
    need_packages bc bison flex libelf-dev xz-utils
    need_programs e2fsprogs mke2fs
}

# Builds $flashpan, and provides what it needs for every tier.
build() {
    need_build_tools
    need_vm_build_tools
    local quiet=()
    if [[ -x $flashpan ]]; then quiet=(--quiet); else say "building Flashpan; this takes a few minutes"; fi
    (cd "$repo" && cargo build --release --locked --target-dir target "${quiet[@]}" </dev/null >&2) ||
        die "the build failed"
}

# Prints the directory in which Flashpan keeps its cache.
cache_dir() {
    realpath -m "${FLASHPAN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/flashpan}"
}
