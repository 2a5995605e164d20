apiVersion: v2
name: evenkeel
description: An operator that runs Kafka-protocol brokers, and keeps their replicas and leaders where you declare them
type: application
version: 0.2.0
appVersion: 0.2.0
# Brokers can be native sidecars, and the CRDs compare quantities in CEL.
kubeVersion: ">=1.30.0-0"
keywords: [kafka, operator, streaming]
