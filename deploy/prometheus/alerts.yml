# A lost node costs only hits, so few of these are critical.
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
        expr: kvdock_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is unhealthy, stopping, or not in the route table."

      - alert: KvdockErasureStuck
        expr: kvdock_erasing == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} still has erased bytes in {{ $labels.tier }}. Look for a failed device or bucket in its log."

      - alert: KvdockNodesDown
        expr: max by (job) (kvdock_fleet_nodes{state="down"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nodes down: {{ $value }}. Start them, or use `kvdock cluster remove`."

      - alert: KvdockEtcdUnreachable
        expr: kvdock_etcd_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, and could not start again without it."

      - alert: KvdockEpochsDiffer
        expr: max by (job) (kvdock_epoch) != min by (job) (kvdock_epoch)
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
            increase(kvdock_items_total{status="corrupt"}[30m]) > 0
            or (kvdock_items_total{status="corrupt"} unless kvdock_items_total{status="corrupt"} offset 30m)
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "Blocks on {{ $labels.instance }} failed their checksums. Check its memory and drives."

      - alert: KvdockFlashBadRecords
        expr: |
          sum by (job, instance) (
            increase(kvdock_flash_bad_records_total[30m]) > 0
            or (kvdock_flash_bad_records_total unless kvdock_flash_bad_records_total offset 30m)
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not read records back from flash. Check its drives."

      - alert: KvdockFlashFailed
        expr: kvdock_flash_failed_logs > 0
        labels: {severity: warning}
        annotations:
          summary: "A flash device of {{ $labels.instance }} is out of use until the node restarts."

      - alert: KvdockStoreEmptied
        expr: |
          increase(kvdock_emptied_total[30m]) > 0
          or (kvdock_emptied_total > 0 unless kvdock_emptied_total offset 30m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dropped blocks that may not be current. See its audit log."

      - alert: KvdockBucketNotOwned
        expr: kvdock_cold_tier_owned == 0
        labels: {severity: warning}
        annotations:
          summary: "The cold tier of {{ $labels.instance }} is off. Give it a prefix of its own."

      - alert: KvdockMemoryQuarantined
        expr: kvdock_quarantined_bytes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds memory for a transfer whose end is unknown."

  - name: kvdock-service
    rules:
      # By misses, since a tenant with no hits may have no series of them.
      - alert: KvdockHitRatioHalved
        expr: |
          1 - sum by (job, tenant) (rate(kvdock_misses_total{op="lookup"}[15m]))
            / sum by (job, tenant) (
                rate(kvdock_hits_total{op="lookup"}[15m]) or rate(kvdock_misses_total{op="lookup"}[15m])
              )
          < 0.5 * sum by (job, tenant) (rate(kvdock_hits_total{op="lookup"}[6h]))
            / sum by (job, tenant) (
                rate(kvdock_hits_total{op="lookup"}[6h]) or rate(kvdock_misses_total{op="lookup"}[6h])
              )
          and sum by (job, tenant) (rate(kvdock_misses_total{op="lookup"}[15m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} hits less than half as often as over the last six hours."

      - alert: KvdockPutsRefused
        expr: |
          sum by (job, tenant) (rate(kvdock_items_total{op="put", status=~"full|over_quota"}[5m]))
            / sum by (job, tenant) (rate(kvdock_items_total{op="put"}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of puts by {{ $labels.tenant }} find no room. Check caps, guarantees and pinned memory."

      # Lookups move no blocks, so one threshold suits every block size.
      - alert: KvdockLookupsSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(kvdock_request_duration_seconds_bucket{op="lookup"}[5m]))
          ) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of lookups on {{ $labels.instance }} take more than 50 ms."

      - alert: KvdockHandshakesRefused
        expr: sum by (job, cause) (rate(kvdock_refused_handshakes_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Hosts are being refused: {{ $labels.cause }}."
