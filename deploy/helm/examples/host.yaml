# A node on each GPU host, with a file on that host's drive.
form: host
nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
host:
  flashPaths: [/mnt/nvme0/kvdock]
flash:
  size: 500Gi
