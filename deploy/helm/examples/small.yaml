# Two nodes with flash and no etcd.
form: small
replicas: 2
flash:
  volumes: 1
  size: 100Gi
