# The kustomization of the last release, rendered. The chart must be able to take its place.
apiVersion: v1
kind: Namespace
metadata:
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
  name: kvdock
---
apiVersion: v1
data:
  etcd: https://etcd.example:2379
  kvdockd.toml: |
    # Keep the resources in statefulset.yaml in step with these two.
    memory = "8GiB"
    shards = 4

    tls_cert = "/etc/kvdock/tls/node.pem"
    tls_key = "/etc/kvdock/tls/node.key"
    tls_client_ca = "/etc/kvdock/tls/ca.pem"

    # An etcd without TLS needs `trusted_fabric` in place of these, which also lets hosts in without TLS.
    etcd_ca = "/etc/kvdock/etcd/ca.pem"
    etcd_cert = "/etc/kvdock/etcd/client.pem"
    etcd_key = "/etc/kvdock/etcd/client.key"

    # Flash needs a larger claim in statefulset.yaml, on fast local storage.
    #flash = "/var/lib/kvdock/flash"
    #flash_size = "100GiB"
kind: ConfigMap
metadata:
  name: kvdock-hk65kcd6d4
  namespace: kvdock
---
apiVersion: v1
kind: Service
metadata:
  name: kvdock
  namespace: kvdock
spec:
  clusterIP: None
  ports:
  - name: data
    port: 7460
    targetPort: data
  - name: admin
    port: 7461
    targetPort: admin
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: kvdock
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvdock
  namespace: kvdock
spec:
  minReadySeconds: 30
  podManagementPolicy: Parallel
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: kvdock
  serviceName: kvdock
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvdock
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - --config=/etc/kvdock/config/kvdockd.toml
        - --data-dir=/var/lib/kvdock
        - --listen=0.0.0.0:7460
        - --admin=0.0.0.0:7461
        - --name=$(POD)
        - --advertise=$(ADDRESS)
        - --etcd=$(ETCD)
        - --join
        env:
        - name: POD
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: ETCD
          valueFrom:
            configMapKeyRef:
              key: etcd
              name: kvdock-hk65kcd6d4
        - name: ADDRESS
          value: $(POD).kvdock.$(NAMESPACE).svc.cluster.local:7460
        - name: KVDOCK_SERVER
          value: $(ADDRESS)
        - name: KVDOCK_TOKEN_FILE
          value: /var/lib/kvdock/token
        - name: KVDOCK_TLS_CA
          value: /etc/kvdock/tls/ca.pem
        - name: KVDOCK_TLS_CERT
          value: /etc/kvdock/tls/client.pem
        - name: KVDOCK_TLS_KEY
          value: /etc/kvdock/tls/client.key
        image: registry.example/kvdock:0.1.0
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /healthz
            port: admin
            scheme: HTTPS
          periodSeconds: 10
          timeoutSeconds: 5
        name: kvdockd
        ports:
        - containerPort: 7460
          name: data
        - containerPort: 7461
          name: admin
        readinessProbe:
          httpGet:
            path: /readyz
            port: admin
            scheme: HTTPS
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits:
            memory: 9Gi
          requests:
            cpu: "4"
            memory: 9Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        startupProbe:
          failureThreshold: 150
          httpGet:
            path: /healthz
            port: admin
            scheme: HTTPS
          periodSeconds: 2
          timeoutSeconds: 2
        volumeMounts:
        - mountPath: /var/lib/kvdock
          name: data
        - mountPath: /etc/kvdock/config
          name: config
          readOnly: true
        - mountPath: /etc/kvdock/tls
          name: tls
          readOnly: true
        - mountPath: /etc/kvdock/etcd
          name: etcd
          readOnly: true
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      terminationGracePeriodSeconds: 300
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: kvdock
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - configMap:
          name: kvdock-hk65kcd6d4
        name: config
      - name: tls
        secret:
          defaultMode: 288
          secretName: kvdock-tls
      - name: etcd
        secret:
          defaultMode: 288
          optional: true
          secretName: kvdock-etcd
  volumeClaimTemplates:
  - metadata:
      name: data
    spec:
      accessModes:
      - ReadWriteOnce
      resources:
        requests:
          storage: 1Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvdock
  namespace: kvdock
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kvdock
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvdock
  namespace: kvdock
spec:
  egress:
  - ports:
    - port: 7460
    to:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: kvdock
  - ports:
    - port: 53
      protocol: UDP
    - port: 53
      protocol: TCP
    - port: 2379
      protocol: TCP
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
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
    ports:
    - port: 7461
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kvdock
  policyTypes:
  - Ingress
  - Egress
