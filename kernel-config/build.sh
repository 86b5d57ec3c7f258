#!/bin/sh
# Builds ./kernel from ./config and Debian's source package, which apt checks against the archive's keys.
set -eu

source=linux-source-6.12
mmdebstrap --mode=unshare --variant=extract --include=$source \
    --aptopt='APT::Sandbox::User "root"' --aptopt='Acquire::Retries "3"' \
    trixie package ${FLASHPAN_DEBIAN_MIRROR:+"$FLASHPAN_DEBIAN_MIRROR"}
echo "unpacking $source"
tar -xf package/usr/src/$source.tar.xz --no-same-owner
rm -rf package
cd $source

export KBUILD_BUILD_USER=flashpan KBUILD_BUILD_HOST=flashpan
make -s tinyconfig >/dev/null
cat ../config >>.config
make -s olddefconfig 2>/dev/null
# Kconfig drops an option with unmet dependencies without a word.
if grep '^CONFIG_' ../config | grep -vxFf .config; then
    echo "the options above did not take" >&2
    exit 1
fi

case $(uname -m) in
aarch64) target=Image built=arch/arm64/boot/Image ;;
*) target=vmlinux built=vmlinux ;;
esac
make -j"$(nproc)" $target
cat $built >../kernel
cd ..
rm -rf $source
