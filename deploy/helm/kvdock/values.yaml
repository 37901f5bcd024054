# fleet: nodes that keep their route table in your etcd.
# small: a few nodes that share a routes file, with no etcd.
# host:  a node on each GPU host, which that host's engines reach over shared memory.
form: fleet

image:
  # Required.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The form `host` has one node on each host that `nodeSelector` picks.
replicas: 3
# Each node's memory for blocks. Every size here is a whole number of Mi, Gi or Ti.
memory: 8Gi
shards: 4
# By default, a core for each shard, and a memory limit that fits `memory` and the node's overhead.
resources: {}
# More keys for kvdockd.toml, such as `look_back: 4h`. They replace the chart's own.
config: {}

# The claim for each node's data directory.
data:
  size: 1Gi
  storageClass: ""

flash:
  # The number of claims for each node. In the form `host`, see `host.flashPaths`.
  volumes: 0
  # The size of each. On a file system, the node uses nine tenths of it.
  size: 100Gi
  storageClass: ""
  # With Block, the container runtime must give the device to the pod's user.
  volumeMode: Filesystem

tls:
  # A Secret with ca.pem, node.pem, node.key, client.pem and client.key. Empty turns TLS off.
  secret: kvdock-tls
  # Whether hosts must show a certificate.
  mutual: true
# Lets hosts in without TLS, and the nodes use an etcd without it.
trustedFabric: false

# A Secret with a token under each tenant's name. The forms `small` and `host` need `default` and
# each of `tenants` in it. In the form `fleet`, only the vLLM example reads it.
tokenSecret: kvdock-tokens
# For the forms `small` and `host`. A tenant may have `guaranteed` and `cap`.
tenants:
  - name: engines

# For the form `fleet`.
etcd:
  # Required, such as [https://etcd.example:2379].
  endpoints: []
  # Each fleet on one etcd needs its own.
  prefix: /kvdock
  # A Secret with ca.pem for https endpoints, and with the files that the next two ask for.
  secret: kvdock-etcd
  # client.pem and client.key.
  clientCertificate: true
  # user, which holds USER:PASSWORD.
  user: false

# For the form `small`.
routes:
  # Raise it whenever you change `replicas` or `drained`.
  epoch: 1
  # The names of pods that hand their blocks over.
  drained: []

# For the form `host`. These are directories on each host, and the release uses NAMESPACE/NAME in each.
host:
  socketPath: /run/kvdock
  dataPath: /var/lib/kvdock
  # One on each drive. Each gets a file of nine tenths of `flash.size`.
  flashPaths: []

cold:
  # Such as s3://bucket/prefix. Each node adds its own name. Empty turns the cold tier off.
  url: ""
  # More keys for the [cold] table, such as `endpoint` and `region`.
  config: {}
  # A Secret whose key `credentials` is the credentials file.
  credentialsSecret: ""
  # The audience of a service account token to use as a web identity, such as sts.amazonaws.com.
  webIdentityAudience: ""
  # A Secret whose key `ca.pem` is the service's CA.
  caSecret: ""

networkPolicy:
  enabled: true
  # The labels of the namespaces that engines run in. A namespace needs all of them, so to
  # replace this one, set it to null beside yours.
  clientNamespaces:
    kvdock-client: "true"
  monitoringNamespace: monitoring
  # More TCP ports that the nodes may connect to, beside those in the URLs of etcd and the bucket.
  egressPorts: []

# These need the Prometheus Operator.
monitoring:
  podMonitor: false
  alerts: false
  # The labels that your Prometheus selects monitors and rules by.
  labels: {}

# An example of an engine that uses this release.
vllm:
  enabled: false
  # Required: vLLM with the kvdock package installed.
  image: ""
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  args: []
  env: []
  tenant: engines
  replicas: 1
  resources:
    limits: {nvidia.com/gpu: 1}
  # In the form `host`, the nodes' own apply.
  nodeSelector: {}
  tolerations: []

clusterDomain: cluster.local
serviceAccountAnnotations: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
