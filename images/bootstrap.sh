#!/bin/sh
# Makes ./tree from Debian's signed archive, adds the harness's modules from ./support, then runs ./finish.sh inside it.
# Usage: bootstrap.sh PACKAGES
set -eu

# A user namespace can make no device nodes and mount no sysfs, so a few devices are borrowed instead.
# The manual's directories stay, since Java's package fails without them.
# shellcheck disable=SC2016 # mmdebstrap expands the hooks.
mmdebstrap --mode=unshare --variant=apt --include="$1" \
    --skip=chroot/mount/dev --skip=chroot/mount/sys \
    --aptopt='APT::Sandbox::User "root"' --aptopt='Acquire::Retries "3"' \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/man/*/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='force-unsafe-io' \
    --extract-hook='for d in null zero urandom; do touch "$1/dev/$d"; mount --bind "/dev/$d" "$1/dev/$d"; done' \
    --customize-hook='install -D -m 644 -t "$1/usr/local/lib/flashpan/flashpan_harness" support/flashpan_harness/*' \
    --customize-hook='chroot "$1" /bin/sh -c "$(cat finish.sh)"' \
    trixie tree ${FLASHPAN_DEBIAN_MIRROR:+"$FLASHPAN_DEBIAN_MIRROR"}

# Receipts name the image by this.
tar --create --sort=name --numeric-owner --mtime=@0 --directory=tree . | sha256sum | cut -d' ' -f1 >digest
