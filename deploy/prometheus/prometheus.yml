# For a fleet from the chart, with no Prometheus Operator. Elsewhere, list the nodes' admin addresses
# in static_configs.
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts know the job by this name.
  - job_name: kvdock
    scheme: https
    tls_config:
      ca_file: /etc/prometheus/kvdock/ca.pem
    # This gives the pods' names, which the certificate has, and not their addresses.
    dns_sd_configs:
      - names: [_admin._tcp.kvdock.kvdock.svc.cluster.local]
