image:
  # Where you have pushed the image from scripts/package.
  repository: rankwatch
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Keys of config.toml; see docs/operating.md.
settings: {}

# The node's folders for the socket and for the records.
socketFolder: /run/rankwatch
stateFolder: /var/lib/rankwatch

# Only a privileged container can open the kernel's log, which tells of errors of NVSwitches, and of
# a GPU's that NVML misses.
privileged: false

gpus:
  # Has NVIDIA's container runtime add its management library. It takes no GPU from any pod.
  enabled: false
  runtimeClassName: nvidia

metrics:
  enabled: true
  port: 9465

fleet:
  enabled: false
  # Its keys become variables: RANKWATCH_FLEET_URL, and any of libpq's such as PGPASSWORD.
  secretName: rankwatch-fleet
  # A Secret that is mounted at /etc/rankwatch-fleet, for certificates.
  filesSecretName: ""

resources:
  # With no limit on the daemon: it has to be there when the node is short of memory.
  daemon:
    requests: {cpu: 50m, memory: 128Mi}
  agent:
    requests: {cpu: 10m, memory: 48Mi}
    limits: {memory: 256Mi}
  shipper:
    requests: {cpu: 10m, memory: 48Mi}
    limits: {memory: 256Mi}

# This class also keeps the kubelet from evicting it, and the kernel from choosing it.
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
