#!/bin/sh
# Runs as root inside the new `datascience` image.
set -eu

# Otherwise every sandbox's first plot would wait for a scan of the fonts.
HOME=/home/user MPLBACKEND=Agg python3 -c 'import matplotlib.pyplot'
chown -R user:user /home/user
ln -s ipython3 /usr/bin/ipython
