#!/bin/sh
# Packs a tree into ./root.ext4, for microVMs to mount read-only.
# Usage: disk.sh TREE
set -eu

kib=$(du -sk --apparent-size "$1" | cut -f1)
files=$(find "$1" -printf . | wc -c)
# Each file may waste a block. The image is sparse, so room to spare is free.
mke2fs -q -F -t ext4 -b 4096 -m 0 -O ^has_journal,^resize_inode -N $((files + 1024)) \
    -d "$1" root.ext4 "$((kib + kib / 10 + files * 5 + 65536))k"
