# shellcheck shell=bash
# A node: its private view of the machine, containerd and the kubelet.

is_cgroup_v2() { [[ -f /sys/fs/cgroup/cgroup.controllers ]]; }

# The kubelet keeps its pods below a cgroup that must exist, with every controller that it uses.
make_cgroups() {
  local cgroup=$NAME-$1 controller hierarchy
  if is_cgroup_v2; then
    for controller in cpu cpuset hugetlb io memory pids; do
      grep -qw "$controller" /sys/fs/cgroup/cgroup.controllers || continue
      echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control ||
        die "cannot enable the $controller controller of cgroup v2"
    done
    mkdir -p "/sys/fs/cgroup/$cgroup"
    return
  fi
  for hierarchy in /sys/fs/cgroup/*/; do mkdir -p "$hierarchy$cgroup"; done
  for controller in cpuset.cpus cpuset.mems; do
    cat "/sys/fs/cgroup/cpuset/$controller" >"/sys/fs/cgroup/cpuset/$cgroup/$controller"
  done
}

remove_cgroups() {
  local cgroup
  for cgroup in /sys/fs/cgroup{,/*}/"$NAME-$1"; do
    [[ ! -d $cgroup ]] || retry 30 find "$cgroup" -depth -type d -delete
  done
}

# Gives this node its own copy of what the kubelet and containerd take to be the machine's.
isolate_files() {
  local path setting
  mount --make-rshared /
  for path in /var/lib/{kubelet,containerd,cni} /var/log; do
    mkdir -p "$path" "$1$path"
    mount --bind "$1$path" "$path"
  done
  mount -t tmpfs tmpfs /run
  # The kubelet insists on setting these. It gets plain files, so that the machine keeps its values.
  for setting in /proc/sys/{vm/{overcommit_memory,panic_on_oom},kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}}; do
    [[ -e $setting ]] || continue
    cat "$setting" >"/run/${setting##*/}"
    mount --bind "/run/${setting##*/}" "$setting"
  done
}

write_runtime_config() {
  local node=$1 directory=$2
  mkdir -p "$directory/cni"
  cat >"$directory/cni/pods.conflist" <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam":
  {"type": "host-local", "subnet": "$(pod_subnet "$node")", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  cat >"$directory/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "busybox:local"
stats_collect_period = 3600
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = { bin_dir = "$STATE/bin/cni", conf_dir = "$directory/cni" }
END
}

write_kubelet_config() {
  cat >"$2/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupRoot: /$NAME-$1
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
clusterDNS: [$CLUSTER_DNS]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: $2/flex
# Only the cluster's own network reaches the kubelet.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
# No registry could give an image back, and measuring disks costs time.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
localStorageCapacityIsolation: false
volumeStatsAggPeriod: -1s
END
}

run_node() {
  local node=$1 directory=$STATE/$1
  echo "$node" >/proc/sys/kernel/hostname
  make_cgroups "$node"
  isolate_files "$directory"
  write_runtime_config "$node" "$directory"
  write_kubelet_config "$node" "$directory"
  daemon "containerd-$node" containerd --config "$directory/containerd.toml"
  retry 60 ctr version
  run_proxy "$node" "$node" "$(node_address "$node")"
  daemon "kubelet-$node" kubelet --kubeconfig="$KUBECONFIG" --config="$directory/kubelet.yaml" \
    --node-ip="$(node_address "$node")" --housekeeping-interval=1m \
    --node-labels="topology.kubernetes.io/zone=${ZONES[${node#node} - 1]}"
  wait
}
