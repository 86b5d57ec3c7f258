#!/bin/sh
# Runs as root inside the new `polyglot` image. Each cache serves only the flags that languages.toml has.
set -eu

work=$(mktemp -d)
cd "$work"

warm_cpp_and_java() {
    header=$(echo /usr/include/*/c++/*/bits/stdc++.h)
    g++ -std=gnu++20 -O2 -pthread -x c++-header -o "$header.gch" "$header"
    cat >Main.java <<'END'
import java.util.*;
public class Main {
    record Pair(int a, String b) {}
    public static void main(String[] args) throws Exception {
        List<Pair> pairs = new ArrayList<>();
        for (var word : args) pairs.add(new Pair(switch (word) { case "a" -> 1; default -> 2; }, word + 1));
        try (var in = new Scanner(System.in)) { pairs.stream().map(p -> p.a()).forEach(System.out::println); }
    }
}
END
    javac -J-XX:+UseSerialGC -J-XX:-UsePerfData -J-XX:ArchiveClassesAtExit=/var/cache/javac.jsa -J-Xlog:disable \
        -proc:none -d . Main.java
}

build_crates() {
    mkdir -p crates/src
    : >crates/src/lib.rs
    printf '[package]\nname = "crates"\nedition = "2021"\n[dependencies]\nmd5 = "*"\nrand = "*"\nregex = "*"\n' \
        >crates/Cargo.toml
    CARGO_HOME=$work/cargo cargo build --quiet --offline --manifest-path crates/Cargo.toml \
        --config 'profile.dev.debug = false' --config 'source.crates-io.replace-with = "debian"' \
        --config 'source.debian.directory = "/usr/share/cargo/registry"'
    install -Dm644 -t /usr/local/lib/crates crates/target/debug/deps/*.rlib crates/target/debug/deps/*.so
    rm -rf /usr/share/cargo/registry/*
}
{
    warm_cpp_and_java
    build_crates
} &

export GOCACHE=/var/cache/go-build CGO_ENABLED=0
HOME=/home/user go telemetry off
chown -R user:user /home/user
HOME=/home/user go build bufio bytes cmp container/... context crypto/md5 crypto/rand crypto/sha1 crypto/sha256 \
    encoding/base64 encoding/binary encoding/csv encoding/hex encoding/json errors flag fmt hash/... io/... log/... \
    maps math/... net/http os/... path/... reflect regexp runtime/debug slices sort strconv strings sync/... testing \
    text/... time unicode/...
HOME=/home/user GO111MODULE=off GOPATH=/usr/share/gocode go build github.com/stretchr/testify/assert \
    testing/internal/testdeps
# Go touches an old entry that it uses, which would copy it into the sandbox, and deletes an old one that it does not.
find "$GOCACHE" -type f -exec touch -d 2037-12-31 {} +
find "$GOCACHE" -type d -exec chmod 777 {} +
rm -f "$GOCACHE/trim.txt"

wait $!
rm -r "$work"
