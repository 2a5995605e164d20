# An application with a broker beside it in each pod. The broker is ready on localhost:9092 before
# the application starts, and stops only after it has exited.
apiVersion: evenkeel.dev/v1alpha1
kind: KafkaCluster
metadata:
  name: beacons
spec:
  brokers: 3
  users:
    - {name: app, write: [beacons]}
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
                  kcat -F librdkafka.properties -b "$KAFKA_BOOTSTRAP_SERVERS" -P -t beacons
              }
              trap 'send stopping; exit' TERM
              # In a new cluster, the user is made a moment after the broker is ready.
              until send starting; do sleep 1; done
              while true; do
                send alive
                sleep 10 & wait $!
              done
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
