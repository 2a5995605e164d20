# shellcheck shell=bash disable=SC2034 # local-kube and the files below read the variables.
# Each host is a set of namespaces, and no route leads out of them.
# The hub holds a bridge, the control plane and DNS, and each node a kubelet and containerd.

NODES=(node1 node2 node3)
HUB_ADDRESS=10.210.0.1
CLUSTER_DNS=$HUB_ADDRESS
SERVICES=10.96.0.0/16
PODS=10.211.0.0/16

# shellcheck source=e2e/kube/hosts/network.sh
source "$E2E/kube/hosts/network.sh"
# shellcheck source=e2e/kube/hosts/control.sh
source "$E2E/kube/hosts/control.sh"
# shellcheck source=e2e/kube/hosts/node.sh
source "$E2E/kube/hosts/node.sh"
# shellcheck source=e2e/kube/hosts/volumes.sh
source "$E2E/kube/hosts/volumes.sh"

# start_host HOST NETWORK_NAMESPACE FUNCTION...: a host has its own process ids, so that all of it dies
# with its first process, as in a power cut. Memory is cheaper here than Go's collector.
start_host() {
  local host=$1 network=$2
  shift 2
  [[ -z $(first_process "$host") ]] || return 0
  GOGC=300 HOME=$STATE setsid nsenter --net="/run/netns/$network" \
    unshare --pid --fork --kill-child --mount-proc --uts \
    "$SELF" internal "$@" </dev/null &>>"$STATE/log/$host.log" &
  echo $! >"$STATE/$host.pid"
}

# Prints nothing if the host is down. The environment shows that the id was not reused since.
first_process() {
  local pid
  pid=$(cat "$STATE/$1.pid" 2>/dev/null) || return 0
  if grep -qzx "HOME=$STATE" "/proc/$pid/environ" 2>/dev/null; then pgrep --parent "$pid" || true; fi
}

stop_host() {
  local pid
  pid=$(first_process "$1")
  if [[ -n $pid ]]; then
    kill -KILL "$pid"
    retry 60 test ! -e "/proc/$pid"
  fi
  rm -f "$STATE/$1.pid"
}

# daemon LOG COMMAND...: runs a server in the background, and again whenever it ends.
daemon() {
  local log=$STATE/log/$1.log
  shift
  while :; do
    "$@" || true
    sleep 1
  done &>>"$log" &
}

on_node() {
  local pid
  pid=$(first_process "$1")
  [[ -n $pid ]] || die "$1 is stopped"
  shift
  nsenter --target "$pid" --mount --net --pid --uts "$@"
}

start_node() {
  set_link "$1" up
  start_host "$1" "$NAME-$1" run_node "$1"
}

# The link goes first: a machine without power resets no connection.
stop_node() {
  set_link "$1" down
  stop_host "$1"
  remove_pod_links "$1"
  # A kubelet waits 3 s on each stale one, and with ten of them gives up before it has registered.
  remove_cgroups "$1"
}

start_control() {
  start_host control "$HUB" run_control
  retry 180 in_hub kubectl get --raw /readyz
}

stop_control() { stop_host control; }

start_hosts() {
  local node
  make_network
  make_credentials
  start_control
  storage_classes | in_hub kubectl apply --filename - >/dev/null
  start_host hub "$HUB" run_hub_services
  for node in "${NODES[@]}"; do start_node "$node"; done
  for node in "${NODES[@]}"; do retry 60 on_node "$node" ctr version; done
  load_busybox
}

remove_hosts() {
  local node
  for node in "${NODES[@]}"; do
    stop_host "$node"
    remove_cgroups "$node"
    [[ ! -e /run/netns/$NAME-$node ]] || ip netns delete "$NAME-$node"
  done
  stop_host hub
  stop_host control
}

# It is every pod's sandbox, and a container for tests that need a shell.
load_busybox() {
  local root=$STATE/busybox applet
  install -D "$STATE/bin/busybox" "$root/bin/busybox"
  for applet in $(busybox --list); do [[ -e $root/bin/$applet ]] || ln -s busybox "$root/bin/$applet"; done
  make_archive busybox:local "$root" '{"Env":["PATH=/bin"],"Cmd":["sleep","2147483647"]}'
  load_archive "$root.tar"
  rm -r "$root"{,.tar}
}
