# shellcheck shell=bash
# One bridge in the hub, a link from it to each node, and a route to each node's pods.

node_address() { echo "${HUB_ADDRESS%.*}.1${1#node}"; }
pod_subnet() { echo "${PODS%.0.0/16}.${1#node}.0/24"; }
set_link() { ip -netns "$HUB" link set "$1" "$2"; }

make_network() {
  local node
  ip netns add "$HUB"
  # kube-proxy rewrites a Service's address, but only once a route has accepted it.
  ip -netns "$HUB" -batch - <<END
link set lo up
link add name switch up type bridge
address add $HUB_ADDRESS/24 dev switch
route add $SERVICES dev switch
END
  for node in "${NODES[@]}"; do connect_node "$node"; done
}

connect_node() {
  local node=$1 network=$NAME-$1 other
  ip netns add "$network"
  ip -netns "$HUB" -batch - <<END
link add name $node master switch up type veth peer name eth0 netns $network
route add $(pod_subnet "$node") via $(node_address "$node")
END
  ip -netns "$network" -batch - <<END
link set lo up
link set eth0 up
address add $(node_address "$node")/24 dev eth0
route add default via $HUB_ADDRESS
END
  for other in "${NODES[@]}"; do
    [[ $other == "$node" ]] || ip -netns "$network" route add "$(pod_subnet "$other")" via "$(node_address "$other")"
  done
  ip netns exec "$network" sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
}

# A dead pod's network lingers while its sockets try to close, and a reboot would have cleared it.
remove_pod_links() {
  local link
  for link in $(ip -netns "$NAME-$1" -brief link | grep -o '^veth[^@]*'); do
    ip -netns "$NAME-$1" link delete "$link" 2>/dev/null || true
  done
}

# run_proxy HOST NODE ADDRESS
run_proxy() {
  daemon "proxy-$1" kube-proxy --kubeconfig="$KUBECONFIG" --hostname-override="$2" --bind-address="$3" \
    --cluster-cidr="$PODS" --conntrack-max-per-core=0 --iptables-sync-period=10m --oom-score-adj=0
}

# Apart from the control plane, since cluster DNS answers from memory while that is down. Like most
# real ones, it gives out old answers, and "no such name", for 30 s.
run_hub_services() {
  cat >"$STATE/Corefile" <<END
cluster.local in-addr.arpa {
  bind $HUB_ADDRESS
  cache 30
  kubernetes {
    ttl 30
    kubeconfig $KUBECONFIG $NAME
  }
}
END
  daemon coredns coredns -conf "$STATE/Corefile"
  # The hub is no Node, and kube-proxy would wait half a minute for one of its name.
  run_proxy hub "${NODES[0]}" "$HUB_ADDRESS"
  wait
}
