# A lost node costs only hits, so few of these are critical.
# Every selector names the job, which the chart replaces with its release's.
groups:
  - name: kvdock-fleet
    rules:
      - alert: KvdockNoNodeReady
        expr: absent(kvdock_ready{job="kvdock"} == 1)
        for: 5m
        labels: {severity: critical, job: kvdock}
        annotations:
          summary: No node is ready, or none can be scraped.

      - alert: KvdockScrapeFailing
        expr: up{job="kvdock"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. Check the node and its certificate."

      - alert: KvdockNodeNotReady
        expr: kvdock_ready{job="kvdock"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is unhealthy, stopping, or not in the route table."

      - alert: KvdockErasureStuck
        expr: kvdock_erasing{job="kvdock"} == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} still has erased bytes in {{ $labels.tier }}. Look for a failed device or bucket in its log."

      - alert: KvdockNodesDown
        expr: max by (job) (kvdock_fleet_nodes{job="kvdock", state="down"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nodes down: {{ $value }}. Start them, or use `kvdock cluster remove`."

      - alert: KvdockEtcdUnreachable
        expr: kvdock_etcd_up{job="kvdock"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, and could not start again without it."

      - alert: KvdockCertificateEndsSoon
        expr: kvdock_certificate_expiry_timestamp_seconds{job="kvdock"} - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A certificate in {{ $labels.file }} of {{ $labels.instance }} ends within 14 days. Renew it."

      - alert: KvdockCertificateEnding
        expr: kvdock_certificate_expiry_timestamp_seconds{job="kvdock"} - time() < 86400
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "A certificate in {{ $labels.file }} of {{ $labels.instance }} ends within a day, or has ended."

      - alert: KvdockEpochsDiffer
        expr: max by (job) (kvdock_epoch{job="kvdock"}) != min by (job) (kvdock_epoch{job="kvdock"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nodes disagree on the route table. Check etcd from the one with the lowest epoch.

  - name: kvdock-data
    rules:
      # A counter that appears at 1 has not increased, hence the second half of these two.
      - alert: KvdockCorruptBlocks
        expr: |
          sum by (job, instance) (
            increase(kvdock_items_total{job="kvdock", status="corrupt"}[30m]) > 0
            or (kvdock_items_total{job="kvdock", status="corrupt"} unless kvdock_items_total{job="kvdock", status="corrupt"} offset 30m)
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "Blocks on {{ $labels.instance }} failed their checksums. Check its memory and drives."

      - alert: KvdockFlashBadRecords
        expr: |
          sum by (job, instance) (
            increase(kvdock_flash_bad_records_total{job="kvdock"}[30m]) > 0
            or (kvdock_flash_bad_records_total{job="kvdock"} unless kvdock_flash_bad_records_total{job="kvdock"} offset 30m)
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not read records back from flash. Check its drives."

      - alert: KvdockFlashFailed
        expr: kvdock_flash_failed_logs{job="kvdock"} > 0
        labels: {severity: warning}
        annotations:
          summary: "A flash device of {{ $labels.instance }} is out of use until the node restarts."

      - alert: KvdockStoreEmptied
        expr: |
          increase(kvdock_emptied_total{job="kvdock"}[30m]) > 0
          or (kvdock_emptied_total{job="kvdock"} > 0 unless kvdock_emptied_total{job="kvdock"} offset 30m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dropped blocks that may not be current. See its audit log."

      - alert: KvdockBucketNotOwned
        expr: kvdock_cold_tier_owned{job="kvdock"} == 0
        labels: {severity: warning}
        annotations:
          summary: "The cold tier of {{ $labels.instance }} is off. Give it a prefix of its own."

      # By a share of the time, since a bucket that fails most writes may still take some.
      - alert: KvdockBucketDown
        expr: avg_over_time(kvdock_cold_tier_up{job="kvdock"}[10m]) < 0.5 and kvdock_cold_tier_owned{job="kvdock"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its bucket. Its log says why."

      - alert: KvdockBucketErrors
        expr: increase(kvdock_cold_tier_errors_total{job="kvdock"}[10m]) > 10 and kvdock_cold_tier_up{job="kvdock"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests from {{ $labels.instance }} to its bucket keep failing. Its log says why."

      - alert: KvdockMemoryQuarantined
        expr: kvdock_quarantined_bytes{job="kvdock"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds memory for a transfer whose end is unknown."

  - name: kvdock-service
    rules:
      # By misses, since a tenant with no hits may have no series of them.
      - alert: KvdockHitRatioHalved
        expr: |
          1 - sum by (job, tenant) (rate(kvdock_misses_total{job="kvdock", op="lookup"}[15m]))
            / sum by (job, tenant) (
                rate(kvdock_hits_total{job="kvdock", op="lookup"}[15m]) or rate(kvdock_misses_total{job="kvdock", op="lookup"}[15m])
              )
          < 0.5 * sum by (job, tenant) (rate(kvdock_hits_total{job="kvdock", op="lookup"}[6h]))
            / sum by (job, tenant) (
                rate(kvdock_hits_total{job="kvdock", op="lookup"}[6h]) or rate(kvdock_misses_total{job="kvdock", op="lookup"}[6h])
              )
          and sum by (job, tenant) (rate(kvdock_misses_total{job="kvdock", op="lookup"}[15m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} hits less than half as often as over the last six hours."

      - alert: KvdockPutsRefused
        expr: |
          sum by (job, tenant) (rate(kvdock_items_total{job="kvdock", op="put", status=~"full|over_quota"}[5m]))
            / sum by (job, tenant) (rate(kvdock_items_total{job="kvdock", op="put"}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of puts by {{ $labels.tenant }} find no room. Check caps, guarantees and pinned memory."

      # Lookups move no blocks, so one threshold suits every block size.
      - alert: KvdockLookupsSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(kvdock_request_duration_seconds_bucket{job="kvdock", op="lookup"}[5m]))
          ) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of lookups on {{ $labels.instance }} take more than 50 ms."

      - alert: KvdockHandshakesRefused
        expr: sum by (job, cause) (rate(kvdock_refused_handshakes_total{job="kvdock"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Hosts are being refused: {{ $labels.cause }}."
