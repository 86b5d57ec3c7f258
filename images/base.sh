#!/bin/sh
# Runs as root inside every new shipped image.
set -eu

useradd --create-home --uid 1000 --user-group --shell /bin/bash user
# It takes effect only in a sandbox that allows new privileges, which no single run does.
echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# A sandbox is disposable, so pip has no system to protect.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED

# Compiling the harness would otherwise take most of each zygote's start. `harness.py` looks for these files.
python3 -m compileall -q -o 2 --invalidation-mode checked-hash /usr/local/lib/flashpan/flashpan_harness

git config --system user.name user
git config --system user.email user@sandbox

# These came from the host that is building the image.
rm -f /etc/hostname /etc/resolv.conf /etc/apt/apt.conf.d/99mmdebstrap
sed -i 's/ \[signed-by=[^]]*\]//' /etc/apt/sources.list
echo sandbox >/etc/hostname

# A build on a host that lends a single uid has no other for apt to change to.
echo 'APT::Sandbox::User "root";' >/etc/apt/apt.conf.d/99flashpan
