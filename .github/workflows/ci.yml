name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  # Fixed, so that a new Clippy cannot fail an old commit.
  RUSTUP_TOOLCHAIN: 1.95.0
  FLASHPAN_REQUIRE_VM: "1"

jobs:
  kvm:
    name: scripts/${{ matrix.script }} on KVM
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        script: [test, bench]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      # The tests run copies of the binary as `nobody`, at paths that no AppArmor profile names.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: scripts/${{ matrix.script }}
        env:
          SCRIPT: scripts/${{ matrix.script }}
        # As root, for the jailer and the `nobody` targets.
        run: |
          sudo --preserve-env=RUSTUP_TOOLCHAIN,FLASHPAN_REQUIRE_VM,SCRIPT,CI \
            env "PATH=$PATH" "RUSTUP_HOME=$HOME/.rustup" "CARGO_HOME=$HOME/.cargo" bash -euc '
              # Only the root cgroup may both hold processes and give controllers to groups below it.
              echo $$ >/sys/fs/cgroup/cgroup.procs
              # Fetches the pinned Firecracker. If no guest boots this fails, where the scripts would emulate KVM.
              scripts/flashpan setup --tier vm
              exec "$SCRIPT"
            ' | tee "$RUNNER_TEMP/output.txt"
      - if: matrix.script == 'bench'
        uses: actions/upload-artifact@v6
        with:
          name: figures
          path: ${{ runner.temp }}/output.txt
          if-no-files-found: error

  licences:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: scripts/licences

  install:
    name: Every route, without root and from an empty cache
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          # Cargo cannot fetch from a shallow clone.
          fetch-depth: 0
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/test-install --fresh

  release:
    runs-on: ubuntu-24.04
    # The binary needs no newer glibc than it is built with, and the runner's would rule out Ubuntu 22.04 and RHEL 9.
    container: debian:12
    timeout-minutes: 30
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl git
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: |
          curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs |
            sh -s -- -y --profile minimal --default-toolchain "$RUSTUP_TOOLCHAIN"
      - run: scripts/release
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  service:
    name: The tarball under systemd
    needs: release
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
      - name: Install it as docs/install.md says
        run: |
          sha256sum --check SHA256SUMS
          tar -xf flashpan-*.tar.gz --strip-components=1
          sudo install bin/flashpan /usr/local/bin/
          sudo flashpan setup --host --user root --yes
          sudo install -Dm 600 -t /etc/flashpan packaging/flashpan.toml
          sudo install -m 644 packaging/flashpan.service /etc/systemd/system/
          sudo sed -i '/^\[server\]$/a allow_tier = ["container"]' /etc/flashpan/flashpan.toml
          sudo systemctl enable --now flashpan
      - name: Wait while it builds its image and kernel
        timeout-minutes: 30
        run: |
          until curl -sf http://127.0.0.1:8787/health; do
            systemctl is-active --quiet flashpan
            sleep 5
          done
      - name: Run code on both tiers, and sudo in a sandbox
        run: |
          FLASHPAN_API_KEY=$(sudo cat /var/lib/flashpan/home/api-key)
          export FLASHPAN_API_KEY FLASHPAN_URL=http://127.0.0.1:8787
          for pair in vm:jailer container:cgroup; do
            flashpan run --json --tier "${pair%:*}" -c 'print(6*7)' </dev/null |
              jq -e --arg control "${pair#*:}" '.stdout == "42\n" and any(.enforced[]; . == $control)'
            id=$(flashpan sandbox create --tier "${pair%:*}")
            flashpan sandbox exec "$id" sudo id -u </dev/null | grep -x 0
          done
          sudo systemctl stop flashpan
          systemctl show flashpan --property Result | grep -x Result=success
      - if: always()
        run: sudo journalctl --unit flashpan --no-pager
