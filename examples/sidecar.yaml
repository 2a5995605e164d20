# An application with a broker beside it in each pod. The broker is ready on localhost:9092 before
# the application starts, and stops only after it has exited.
apiVersion: evenkeel.dev/v1alpha1
kind: KafkaCluster
metadata:
  name: beacons
spec:
  brokers: 3
  podTemplate:
    spec:
      containers:
        - name: app
          image: edenhill/kcat:1.7.1
          command: [/bin/sh, -c]
          args:
            - |
              send() { echo "$HOSTNAME $1" | kcat -P -b localhost:9092 -t beacons; }
              trap 'send stopping; exit' TERM
              while true; do
                send alive
                sleep 10 & wait $!
              done
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
