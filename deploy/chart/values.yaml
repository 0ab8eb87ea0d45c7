# docs/guides/kubernetes.md explains these. The chart takes secrets by name, and never as values.

image:
  repository: ""  # Required: where you pushed the image of deploy/Dockerfile.
  tag: ""  # Default: the chart's appVersion.
  digest: ""  # Takes the tag's place.
  pullPolicy: IfNotPresent
  pullSecrets: []

database:
  secret: ""  # Required: a Secret that holds a postgresql:// URL.
  key: url

apiKeys:
  # A Secret with an entry for `default` and for each tenant, of one key a line. Without one, the
  # chart makes a key for each, and keeps them through upgrades.
  secret: ""

# The registries that sandboxes' images and snapshots come from.
registries:
  secret: ""  # A Secret of the type kubernetes.io/dockerconfigjson.
  credHelpers: {}  # REGISTRY: NAME, for a docker-credential-NAME that your image has.
  mirrors: []  # [REGISTRY=]URL
  insecure: []  # HOST[:PORT]

# The server's settings, as in docs/reference/settings.md. A change restarts every pod, so it drains the nodes.
settings: {}
#  snapshot_repository: registry.example/pinfold/snapshots
#  cluster_networks: [198.51.100.0/24]
#  tenants: {research: {max_sandboxes: 200}}
#  pools: {python: {size: 8, image: "python:3.12-slim"}}

# ReadWriteMany claims that every node mounts, by the volume name that sandboxes ask for.
sharedClaims: {}
#  datasets: {claimName: datasets, tenant: research, readOnly: true}

api:
  replicas: 2
  drainSeconds: 30  # How long a stopping replica waits for its requests.
  maxUnavailable: 1  # The disruption budget. null makes none.
  trustedProxies: []  # Ranges whose X-Forwarded-For and -Proto count, such as the ingress's pods.
  resources:
    requests: {cpu: 250m, memory: 192Mi}
    limits: {memory: 1Gi}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    cpuUtilization: 70
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

node:
  replicas: 2
  drainSeconds: 600  # How long a stopping node lets its sandboxes run.
  maxUnavailable: 1
  # With OnDelete, an upgrade leaves each node pod as it is until you delete it.
  updateStrategy: RollingUpdate
  resources:  # For the pod and all its sandboxes together.
    requests: {cpu: "1", memory: 2Gi}
  storage:  # Images, snapshots, named volumes and sandboxes' files. It must be ext4, XFS or Btrfs.
    size: 100Gi
    className: null  # null is the cluster's default class, and "" is none.
  autoscaling:  # It needs an adapter that serves `pinfold_sandboxes` as a pod's custom metric.
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    sandboxesPerPod: 500
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

service:
  type: ClusterIP
  port: 80
  annotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true  # Only API replicas may reach a node.
  metricsFrom: []  # Peers that may also reach the nodes' /metrics.
