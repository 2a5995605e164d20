# shellcheck shell=bash
# etcd, the API server with RBAC, the controllers and the scheduler.

make_credentials() {
  local pki=$STATE/pki token
  local certificate=(openssl req -x509 -days 365 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1)
  install -d -m 700 "$pki"
  token=$(openssl rand -hex 24)
  echo "$token,admin,admin,system:masters" >"$pki/tokens.csv"
  {
    "${certificate[@]}" -subj "/CN=$NAME" -keyout "$pki/ca.key" -out "$pki/ca.crt"
    "${certificate[@]}" -subj /CN=kube-apiserver -keyout "$pki/api.key" -out "$pki/api.crt" \
      -CA "$pki/ca.crt" -CAkey "$pki/ca.key" -addext basicConstraints=critical,CA:FALSE \
      -addext "subjectAltName=IP:$HUB_ADDRESS,IP:${SERVICES%.0/16}.1,DNS:kubernetes.default.svc"
    openssl genrsa -out "$pki/accounts.key" 2048
  } 2>>"$STATE/log/openssl.log"
  cat >"$KUBECONFIG" <<END
apiVersion: v1
kind: Config
current-context: $NAME
contexts: [{name: $NAME, context: {cluster: $NAME, user: admin}}]
users: [{name: admin, user: {token: "$token"}}]
clusters:
  - name: $NAME
    cluster: {server: "https://$HUB_ADDRESS:6443", certificate-authority-data: $(base64 -w0 "$pki/ca.crt")}
END
}

run_control() {
  local pki=$STATE/pki
  local client=(--kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 --kube-api-qps=100)
  # Only processes are ever killed here, so etcd loses nothing by skipping fsync.
  ETCD_UNSUPPORTED_ARCH=$(architecture) daemon etcd etcd --data-dir="$STATE/etcd" --unsafe-no-fsync \
    --heartbeat-interval=500 --election-timeout=2500
  daemon apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address="$HUB_ADDRESS" \
    --tls-cert-file="$pki/api.crt" --tls-private-key-file="$pki/api.key" --token-auth-file="$pki/tokens.csv" \
    --authorization-mode=RBAC --enable-admission-plugins=OwnerReferencesPermissionEnforcement \
    --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true \
    --service-cluster-ip-range="$SERVICES" --kubelet-preferred-address-types=InternalIP \
    --service-account-issuer=https://kubernetes.default.svc --service-account-key-file="$pki/accounts.key" \
    --service-account-signing-key-file="$pki/accounts.key" --enable-priority-and-fairness=false
  retry 180 kubectl get --raw /readyz
  daemon controllers kube-controller-manager "${client[@]}" --root-ca-file="$pki/ca.crt" \
    --service-account-private-key-file="$pki/accounts.key" --flex-volume-plugin-dir="$STATE/flex" \
    --controllers='*,-persistentvolume-attach-detach-controller,-horizontal-pod-autoscaler-controller'
  daemon scheduler kube-scheduler "${client[@]}"
  daemon volumes run_provisioner
  wait
}
