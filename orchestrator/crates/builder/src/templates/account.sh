# Gives the image the account $1, and with $2 sudo without a password. Not every image has useradd.
set -eu
name=$1
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH

# Whether a row of the table $1 has the name or the id $2.
has() {
    while IFS=: read -r row _ id _; do
        if [ "$row" = "$2" ] || [ "$id" = "$2" ]; then return 0; fi
    done <"$1"
    return 1
}

# Appends the row $2 to the table $1, whose last line may lack its end.
add() {
    if [ -n "$(tail -c 1 "$1")" ]; then echo >>"$1"; fi
    echo "$2" >>"$1"
}

[ -e /etc/passwd ] || { echo root:x:0:0::/root:/bin/sh >/etc/passwd && mkdir -p /root; }
[ -e /etc/group ] || echo root:x:0: >/etc/group

if ! has /etc/passwd "$name"; then
    uid=1000
    while has /etc/passwd $uid || has /etc/group $uid; do uid=$((uid + 1)); done
    has /etc/group "$name" || add /etc/group "$name:x:$uid:"
    while IFS=: read -r row _ gid _; do [ "$row" != "$name" ] || break; done </etc/group
    shell=/bin/bash
    [ -x $shell ] || shell=/bin/sh
    add /etc/passwd "$name:x:$uid:$gid::/home/$name:$shell"
    [ ! -e /etc/shadow ] || add /etc/shadow "$name:*:::::::"
    if [ ! -d "/home/$name" ]; then
        mkdir -p "/home/$name"
        [ ! -d /etc/skel ] || cp -a /etc/skel/. "/home/$name"
    fi
    chown -hR "$uid:$gid" "/home/$name"
fi

# Written even without sudo, which a later step may install.
if [ -n "${2-}" ] && [ ! -e "/etc/sudoers.d/$name" ]; then
    mkdir -p /etc/sudoers.d
    echo "$name ALL=(ALL:ALL) NOPASSWD: ALL" >"/etc/sudoers.d/$name"
    chmod 440 "/etc/sudoers.d/$name"
fi
