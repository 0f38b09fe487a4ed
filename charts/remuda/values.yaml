# docs/kubernetes.md has worked examples.

# Replaces the prefix of every object's name.
fullnameOverride: ""
imagePullSecrets: []
# `0.0.0.0`, or `[::]` in an IPv6 cluster.
listenAddress: 0.0.0.0
# `json` or `text`.
logFormat: json

controller:
  image:
    repository: remuda-controller
    # The chart's appVersion when empty.
    tag: ""
    pullPolicy: IfNotPresent
  # More than one needs `postgres.existingSecret`.
  replicas: 1
  # How long a node that is cut off goes on with its turns.
  lease: 2m
  # The operator's config.toml as YAML: budgets, prices, webhooks, bindings. It is stored in a Secret.
  config: {}
  # A Secret whose `config.toml` is used instead.
  existingConfigSecret: ""
  # The SQLite volume. It must be block storage, not NFS.
  persistence:
    size: 10Gi
    storageClass: ""
  # The folder on that volume that holds the store. To restore a backup, copy it there and name its folder here.
  storeFolder: controller
  # `false` runs the pod in a user namespace, which the cluster and the volume's file system must support.
  hostUsers: true
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

postgres:
  # A Secret that holds a postgres:// URL. SQLite is used when this is empty.
  existingSecret: ""
  key: url

tokens:
  # A Secret with `admin-token` and `node-token`, of 16 characters or more. One is made when this is empty.
  existingSecret: ""

tls:
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`. One is made when this is empty.
  existingSecret: ""
  # Host names and addresses by which clients outside the cluster reach the controller.
  extraNames: []
  certManager:
    enabled: false
    # An issuer that fills in `ca.crt` and signs for in-cluster names, such as a CA or Vault issuer.
    issuerRef: {}

# Pools of node agents, by name. Each takes whatever it leaves out from `poolDefaults`.
# Set `default: null` to drop this one.
pools:
  default: {}

poolDefaults:
  image:
    repository: remuda-node
    tag: ""
    pullPolicy: IfNotPresent
  replicas: 2
  # Attempts at once on each node.
  slots: 2
  # For runs to select nodes by. Every node also has `pool=NAME`.
  labels: {}
  # The projects that the pool works for; empty for all that its token allows.
  projects: []
  # The URLs that it may fetch and push; a trailing `*` matches any rest.
  repositories: []
  # A Secret whose `node-token` replaces the shared one, such as a token for some projects only.
  tokenSecret: ""
  # Secrets whose keys become environment variables. A turn gets those that its `pass_env` names.
  providerSecrets: []
  git:
    # A Secret whose `credentials` holds lines such as https://USER:TOKEN@github.com
    credentialsSecret: ""
    # A Secret with `ssh-privatekey` and `known_hosts`.
    sshSecret: ""
  # Hides the node's token and the two git Secrets from turns, checks and set-up commands.
  hideSecrets: true
  # The memory that one turn or check may use, such as `3G`, or `none`. A binding's `memory_limit` overrides it.
  # `auto` is nine tenths of `resources.limits.memory`, divided by `slots`.
  turnMemoryLimit: auto
  sandbox:
    # Runs every turn in the sandbox. First copy files/remuda-sandbox.json to /var/lib/kubelet/seccomp on each machine.
    enabled: false
    # Hosts that every sandboxed turn may reach, such as "@npm" or "*.example.com".
    allowHosts: []
  # The pods' seccomp profile. When empty it is RuntimeDefault, or with `sandbox.enabled`
  # {type: Localhost, localhostProfile: remuda-sandbox.json}. Set that here to sandbox only the runs that ask for it.
  seccompProfile: {}
  # The pods' AppArmor profile, on Kubernetes 1.30 or later. The sandbox needs one that allows mounts.
  appArmorProfile: {}
  # `false` runs the pods in user namespaces, which the cluster and the volumes' file system must support.
  hostUsers: true
  # The nodes' config.toml as YAML. It is stored in a ConfigMap, so keep keys out of it.
  config:
    bindings:
      claude:
        pass_env: [ANTHROPIC_*, CLAUDE_CODE_OAUTH_TOKEN]
      codex:
        pass_env: [CODEX_API_KEY, OPENAI_*]
      gemini:
        pass_env: [GEMINI_API_KEY]
      copilot:
        pass_env: [COPILOT_GITHUB_TOKEN]
  # How long a stopping node may take to finish its turns.
  terminationGracePeriodSeconds: 3600
  # How many nodes a cluster's maintenance may stop at once.
  maxUnavailable: 1
  # The spool, the workspaces and the CLIs' home directory.
  persistence:
    size: 20Gi
    storageClass: ""
  # Needs an adapter that serves `remuda_wanted_slots` as an external metric.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 10
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 8Gi}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

networkPolicy:
  enabled: true
  # Who may reach the gRPC port, besides the nodes. Empty for anyone: it has TLS and tokens.
  grpcFrom: []
  # Who may reach the plain HTTP port, which has the metrics and the dashboard. Empty for no one;
  # `kubectl port-forward` and probes work regardless.
  httpFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Where nodes, and so turns, may connect besides the controller and DNS: by default to public
  # addresses only. Add a rule for a git server, proxy or collector on a private network.
  nodeEgress:
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock:
            cidr: 2000::/3
  extraNodeEgress: []

monitoring:
  # Sends traces from every pod to this OTLP/gRPC address, such as http://collector.monitoring:4317
  otlpEndpoint: ""
  # These two need the Prometheus Operator.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
