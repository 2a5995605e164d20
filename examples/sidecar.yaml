# An application with a broker beside it in each pod. The broker is ready on localhost:9092 before
# the application starts, and stops only after it has exited. Each application writes to the partition
# that its own broker leads. A consumer sets client.rack=$EVENKEEL_CLIENT_RACK to read from that broker.
apiVersion: evenkeel.dev/v1alpha1
kind: KafkaCluster
metadata:
  name: beacons
spec:
  brokers: 3
  users:
    - {name: app, write: [beacons], read: [beacons]}
  # This user's Secret is mounted at $EVENKEEL_LOGIN_DIR.
  sidecarUser: app
  podTemplate:
    spec:
      containers:
        - name: app
          image: edenhill/kcat:1.7.1
          command: [/bin/sh, -c]
          args:
            - |
              cd "$EVENKEEL_LOGIN_DIR"
              send() {
                echo "$HOSTNAME $1, beside broker $EVENKEEL_BROKER_ID in $EVENKEEL_RACK" |
                  kcat -F librdkafka.properties -b "$KAFKA_BOOTSTRAP_SERVERS" -P -t beacons \
                    -p "$EVENKEEL_BROKER_ID" -X allow.auto.create.topics=false
              }
              trap 'send stopping; exit' TERM
              # In a new cluster, the user and the partition are made a moment after the broker is ready.
              until send starting; do sleep 1; done
              while true; do
                send alive
                sleep 10 & wait $!
              done
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: evenkeel.dev/v1alpha1
kind: PartitionPlan
metadata:
  name: beacons
spec:
  cluster: beacons
  topics:
    - {name: beacons, localPartitions: true, replicationFactor: 3}
