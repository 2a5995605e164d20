# shellcheck shell=bash
# What `make demo` shows. The place where it runs gives WORK, client, log_in and lose_a_broker.

RECORDS=60000
RUN=run-$(date +%s)

heading() { printf '\n== %s\n' "$*"; }

# Prints a command as a user would type it, and runs it.
show() {
  local word line=\$
  for word; do
    if [[ $word =~ ^[[:alnum:]/.:=,_-]+$ ]]; then line+=" $word"; else line+=" '$word'"; fi
  done
  echo "$line"
  "$@"
}

# records FIRST LAST
records() { awk -v run="$RUN" -v n="$1" -v last="$2" 'BEGIN { while (n <= last) printf "%s %08d %01000d\n", run, n++, 0 }'; }

produce() { client -P -E -X enable.idempotence=true -X sticky.partitioning.linger.ms=0; }

placement() { client -L | grep -E '^ +partition'; }

# Prints further records until the file `stop` appears, and leaves the number of the last in `written`.
more_records() {
  local last=$RECORDS
  until [[ -e $WORK/stop ]]; do
    records $((last + 1)) $((last += 100))
    sleep 0.2
  done
  echo "$last" >"$WORK/written"
}

# Broker 3 and two others, each on a node of its own. Prints nothing if there are not three such.
brokers_apart() {
  local id node chosen=() taken=' '
  for id in 3 1 2 0; do
    node=$(kubectl get pod "demo-$id" --output 'jsonpath={.spec.nodeName}')
    [[ $taken == *" $node "* ]] || chosen+=("$id")
    taken+="$node "
  done
  ((${#chosen[@]} < 3)) || echo "${chosen[0]},${chosen[1]},${chosen[2]}"
}

# One line, with each broker's replicas and a bar of its bytes.
loads() {
  kubectl get kafkacluster demo --output 'jsonpath={range .status.brokers[*]}{.id} {.replicas} {.bytes}{"\n"}{end}' |
    awk '{ printf "  %d: %-8s %2d MiB", $1, substr("##########", 1, $2), $3 / 1048576 } END { print "" }'
}

plan_row() { kubectl get partitionplan orders --no-headers; }

# follow OBJECT VIEW: prints VIEW each time it changes, until OBJECT is Ready.
follow() {
  local last='' now ready=false deadline=$((SECONDS + 600))
  until $ready; do
    kubectl wait "$1" --for=condition=Ready --timeout=1s &>/dev/null && ready=true
    now=$("$2")
    [[ $now == "$last" ]] || echo "$now"
    last=$now
    if ((SECONDS > deadline)); then
      kubectl describe "$1"
      die "$1 did not become Ready"
    fi
  done
}

start_a_cluster() {
  heading "Start a cluster of four brokers, and apply a plan"
  show kubectl apply -f examples/cluster.yaml -f examples/plan.yaml
  follow kafkacluster/demo health
  show kubectl wait --for=condition=Ready --timeout=5m partitionplan/orders
  show kubectl get pods -o wide
}

move_a_partition() {
  local apart target writer
  heading "Write $RECORDS records with kcat"
  records 1 "$RECORDS" | produce
  placement

  apart=$(brokers_apart)
  target=${apart:-3,1,2}
  heading "Keep writing, and move partition 0 from brokers 0,1,2 to $target, slowly enough to watch"
  trap 'touch "$WORK/stop"' EXIT
  more_records | produce &
  writer=$!
  show kubectl patch kafkacluster demo --type=merge -p '{"spec": {"moves": {"throttle": "2Mi"}}}'
  kubectl get partitionplan orders
  show kubectl patch partitionplan orders --type=json \
    -p '[{"op": "replace", "path": "/spec/partitions/0/replicas", "value": ['"$target"']}]'
  follow partitionplan/orders plan_row
  touch "$WORK/stop"
  wait "$writer" || die "a write failed during the move"
  placement
  [[ $(placement) == *"partition 0, leader 3, replicas: $target,"* ]] || die "partition 0 is not as planned"
  [[ -z $apart ]] || show kubectl wait --for=condition=FaultTolerant --timeout=1m kafkacluster/demo
}

add_a_broker() {
  heading "Add a broker, and watch it fill (# is one replica)"
  show kubectl scale kafkacluster demo --replicas=5
  follow kafkacluster/demo loads
  placement
  kubectl patch kafkacluster demo --type=merge -p '{"spec": {"moves": null}}' >/dev/null
}

health() {
  kubectl get kafkacluster demo --output \
    'jsonpath={range .status.conditions[?(@.type=="Ready")]}  {.reason}: {.message}{end}{"\n"}'
}

read_back() {
  heading "Read every record back"
  local written
  written=$(<"$WORK/written")
  client -C -o beginning -e | grep "^$RUN " | LC_ALL=C sort | cmp - <(records 1 "$written") ||
    die "what was read differs from what was written"
  echo "All $written records were read, each once."
}

tell_the_story() {
  start_a_cluster
  log_in
  move_a_partition
  add_a_broker
  # Neither healing nor a drain changes an exact placement.
  kubectl patch partitionplan orders --type=merge -p '{"spec": {"partitions": null}}' >/dev/null
  lose_a_broker
  read_back
}
