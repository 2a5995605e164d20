# shellcheck shell=bash disable=SC2034 # local-kube reads the variables.
# The backend for machines with Docker. The control plane's container lends its network as the hub.

BACKEND_TOOLS=()
NODES=("$NAME"-worker{,2,3})
CLUSTER_DNS=10.96.0.10
CONTROL=$NAME-control-plane

kind_config() {
  echo '{"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "nodes": [{"role": "control-plane"}'
  printf ', {"role": "worker", "labels": {"topology.kubernetes.io/zone": "%s"}}' "${ZONES[@]}"
  echo ']}'
}

backend_up() {
  # Not grep -q: leaving early could fail the pipe, and someone's cluster would pass for ours.
  if kind get clusters 2>/dev/null | grep -x "$NAME" >/dev/null; then
    rm -r "$STATE"
    die "kind already has a cluster called '$NAME' that is not ours: set EVENKEEL_KUBE to another name"
  fi
  kind_config | kind create cluster --name "$NAME" --kubeconfig "$KUBECONFIG" --config -
  ip netns attach "$HUB" "$(docker inspect --format '{{.State.Pid}}' "$CONTROL")"
  kubectl config set-cluster "kind-$NAME" --server=https://127.0.0.1:6443 >/dev/null
}

backend_down() { kind delete cluster --name "$NAME" --kubeconfig "$KUBECONFIG"; }

on_node() { docker exec --interactive "$@"; }
stop_node() { docker kill "$1" >/dev/null; }
start_node() { docker start "$1" >/dev/null; }

api_is_down() { ! in_hub kubectl get --raw /readyz; }

# The control plane is static pods, which the kubelet stops when their manifests go.
stop_control() {
  on_node "$CONTROL" sh -c 'mkdir -p /stopped && mv /etc/kubernetes/manifests/* /stopped'
  retry 120 api_is_down
}

start_control() {
  on_node "$CONTROL" sh -c '[ ! -d /stopped ] || { mv /stopped/* /etc/kubernetes/manifests && rmdir /stopped; }'
  retry 180 in_hub kubectl get --raw /readyz
}
