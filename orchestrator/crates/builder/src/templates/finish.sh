# E2B's users count on owning their home, and on writing to /code and /usr/local. Only what differs is changed,
# since each changed file is stored again. The steps may have removed any of these programs, which is no failure.
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH
mkdir -p /code /home/user
find /home/user ! -user user -exec chown -h "user:$(id -g user)" {} +
find /code /usr/local -path /usr/local/lib/flashpan -prune -o -type d ! -perm -777 -exec chmod 777 {} + 2>/dev/null
exit 0
