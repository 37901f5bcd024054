apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvdock
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kvdock
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kvdock-client: "true"
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvdock
      ports:
        - port: 7460
    # The admin listener asks for no credentials, and its metrics name the tenants.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 7461
  egress:
    # For the blocks that nodes move, and for `kvdock`, run in a pod.
    - to:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvdock
      ports:
        - port: 7460
    # DNS and etcd go by port, since where they are differs between clusters.
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
        - {port: 2379, protocol: TCP}
