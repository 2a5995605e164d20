# shellcheck shell=bash
# Finds at once what would keep the local Kubernetes from starting.

LEAST_MEMORY_KIB=$((3 << 20))

check() {
  local memory program
  architecture >/dev/null
  memory=$(awk '/^MemTotal:/ { print $2 }' /proc/meminfo)
  ((memory >= LEAST_MEMORY_KIB)) || die "the local Kubernetes needs 3 GiB of memory, and this machine has $((memory >> 10)) MiB"
  if ! have apt-get; then
    for program in containerd runc ip iptables nft conntrack; do
      have "$program" || die "$program is missing, and only apt-get is used to install it"
    done
  fi
  as_root "run Kubernetes' nodes" true || die "the local Kubernetes needs root, and sudo gave none"
  privileged check_as_root
}

check_as_root() {
  local cgroups=/sys/fs/cgroup/memory
  unshare --net --mount --pid --fork --mount-proc true 2>/dev/null ||
    die "root can't make namespaces here, as inside a container that is not privileged"
  if is_cgroup_v2; then
    cgroups=/sys/fs/cgroup
    # Only the real root lacks this file, and any other can't both hold processes and hand controllers down.
    [[ ! -e $cgroups/cgroup.type ]] || die "the local Kubernetes needs the machine's own cgroups, and this is a container"
  fi
  [[ -w $cgroups/cgroup.procs ]] || die "root can't write to $cgroups"
}
