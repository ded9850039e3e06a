apiVersion: v2
name: rankwatch
description: Says why a rank of a distributed training job died, on each node
type: application
version: 0.2.0
appVersion: 0.2.0-1
kubeVersion: ">=1.26.0-0"
