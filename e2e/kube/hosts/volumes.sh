# shellcheck shell=bash
# The StorageClasses. A volume is a directory, made on the node that the scheduler picks, grown on
# request and removed with its claim, unless it is set to Retain. Nothing enforces the size. Like a
# cloud's, volumes can't grow without limit, and those of the class `slow` take a while to come.

LARGEST_VOLUME=$((1 << 40))
SLOW_SECONDS=90

storage_classes() {
  local pair
  for pair in local:true slow:false; do
    cat <<END
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: ${pair%:*}, annotations: {storageclass.kubernetes.io/is-default-class: "${pair#*:}"}}
provisioner: evenkeel.dev/local
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
END
  done
}

# One line for each event, with | between fields that may be empty.
watch_claims() {
  local fields='{.type}'
  fields+=$(printf '|{.object.%s}' metadata.{namespace,name,uid} spec.{storageClassName,volumeName,accessModes} \
    'metadata.annotations.volume\.kubernetes\.io/selected-node' {spec.resources.requests,status.capacity}.storage)
  exec kubectl get persistentvolumeclaims --all-namespaces --watch --output-watch-events \
    --output "jsonpath=$fields"'{"\n"}'
}

run_provisioner() {
  local event namespace claim uid class volume modes node wanted size claims watch
  # Claims may have gone since the last watch ended.
  for volume in $(kubectl get persistentvolumes --output 'jsonpath={.items[?(@.status.phase=="Released")].metadata.name}'); do
    [[ ! -d $STATE/volumes/$volume ]] || delete_volume "$volume"
  done
  exec {claims}< <(watch_claims)
  watch=$!
  while IFS='|' read -r event namespace claim uid class volume modes node wanted size; do
    [[ $class == local || $class == slow ]] || continue
    if [[ $event == DELETED ]]; then
      delete_volume "${volume:-pvc-$uid}"
    elif [[ -z $volume && -n $node && $class == slow ]]; then
      (sleep "$SLOW_SECONDS" && kubectl get persistentvolumeclaim "$claim" --namespace "$namespace" &&
        create_volume "$namespace" "$claim" "$uid" "$node" "$wanted" "$modes" "$class") </dev/null &
    elif [[ -z $volume && -n $node ]]; then
      create_volume "$namespace" "$claim" "$uid" "$node" "$wanted" "$modes" "$class"
    elif [[ -n $size && $size != "$wanted" ]]; then
      grow_volume "$namespace" "$claim" "$volume" "$wanted"
    fi || break # The next watch lists every claim, and so tries again.
  done <&"$claims"
  exec {claims}<&-
  kill "$watch" 2>/dev/null
}

create_volume() {
  local namespace=$1 claim=$2 uid=$3 node=$4 size=$5 modes=$6 class=$7
  mkdir -p "$STATE/volumes/pvc-$uid"
  kubectl apply --server-side --validate=false --filename - <<END
apiVersion: v1
kind: PersistentVolume
metadata: {name: pvc-$uid, annotations: {pv.kubernetes.io/provisioned-by: evenkeel.dev/local}}
spec:
  storageClassName: $class
  capacity: {storage: "$size"}
  accessModes: $modes
  persistentVolumeReclaimPolicy: Delete
  claimRef: {namespace: "$namespace", name: "$claim", uid: "$uid"}
  local: {path: $STATE/volumes/pvc-$uid}
  nodeAffinity:
    required:
      nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [$node]}]}]
END
}

grow_volume() {
  local namespace=$1 claim=$2 volume=$3 capacity="{\"capacity\": {\"storage\": \"$4\"}}"
  local refusal='{"type": "ControllerResizeError", "status": "True", "message": "a volume has at most 1Ti"}'
  if (($(numfmt --from=auto "$4") > LARGEST_VOLUME)); then
    kubectl patch persistentvolumeclaim "$claim" --namespace "$namespace" --subresource=status \
      --type=merge --patch "{\"status\": {\"conditions\": [$refusal]}}"
    return
  fi
  kubectl patch persistentvolume "$volume" --type=merge --patch "{\"spec\": $capacity}" &&
    kubectl patch persistentvolumeclaim "$claim" --namespace "$namespace" --subresource=status \
      --type=merge --patch "{\"status\": {\"capacity\": {\"storage\": \"$4\"}, \"conditions\": null}}"
}

delete_volume() {
  local policy
  policy=$(kubectl get persistentvolume "$1" --ignore-not-found --output 'jsonpath={.spec.persistentVolumeReclaimPolicy}') || return
  [[ $policy != Retain ]] || return 0
  kubectl delete persistentvolume "$1" --ignore-not-found --wait=false && rm -rf "${STATE:?}/volumes/$1"
}
