# A fleet on your etcd, with two flash volumes for each node, a bucket and monitors.
form: fleet
etcd:
  endpoints: [https://etcd.example:2379]
flash:
  volumes: 2
  size: 1Ti
  storageClass: local-nvme
cold:
  url: s3://kvdock/production
  config:
    endpoint: https://s3.example:9000
  credentialsSecret: kvdock-bucket
  caSecret: kvdock-bucket
monitoring:
  podMonitor: true
  alerts: true
