# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml

tests:
  - name: one ready node is enough
    interval: 1m
    input_series:
      - series: kvdock_ready{job="kvdock", instance="a"}
        values: 0x30
      - series: kvdock_ready{job="kvdock", instance="b"}
        values: 1x10 stale
    alert_rule_test:
      - {alertname: KvdockNoNodeReady, eval_time: 10m, exp_alerts: []}
      - alertname: KvdockNoNodeReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: kvdock}
            exp_annotations:
              summary: "No node is ready, or none can be scraped."

  - name: a restart is too short to alert
    interval: 1m
    input_series:
      - series: up{job="kvdock", instance="a"}
        values: 1 0 0 0 1 0x20
      - series: up{job="kvdock", instance="b"}
        values: 1x25
    alert_rule_test:
      - {alertname: KvdockScrapeFailing, eval_time: 3m, exp_alerts: []}
      - alertname: KvdockScrapeFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "a cannot be scraped. Check the node and its certificate."

  - name: a slow start is too short to alert
    interval: 1m
    input_series:
      - series: kvdock_ready{job="kvdock", instance="a"}
        values: 0x20
      - series: kvdock_ready{job="kvdock", instance="b"}
        values: 0x8 1x12
    alert_rule_test:
      - {alertname: KvdockNodeNotReady, eval_time: 8m, exp_alerts: []}
      - alertname: KvdockNodeNotReady
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "a is unhealthy, stopping, or not in the route table."

  - name: a drained node is not down, and two reports make one alert
    interval: 1m
    input_series:
      - series: kvdock_fleet_nodes{job="kvdock", instance="a", state="drained"}
        values: 1x30
      - series: kvdock_fleet_nodes{job="kvdock", instance="a", state="down"}
        values: 0x14 1x15
      - series: kvdock_fleet_nodes{job="kvdock", instance="b", state="down"}
        values: 0x14 1x15
    alert_rule_test:
      - {alertname: KvdockNodesDown, eval_time: 14m, exp_alerts: []}
      - alertname: KvdockNodesDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock}
            exp_annotations:
              summary: "Nodes down: 1. Start them, or use `kvdock cluster remove`."

  - name: an election is too short to alert
    interval: 1m
    input_series:
      - series: kvdock_etcd_up{job="kvdock", instance="a"}
        values: 1 0 1 1 0x20
      - series: kvdock_etcd_up{job="kvdock", instance="b"}
        values: 1x24
    alert_rule_test:
      - {alertname: KvdockEtcdUnreachable, eval_time: 1m, exp_alerts: []}
      - alertname: KvdockEtcdUnreachable
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "a cannot reach etcd, and could not start again without it."

  - name: a node catches up once, and then does not
    interval: 1m
    input_series:
      - series: kvdock_epoch{job="kvdock", instance="a"}
        values: 1 2x9 3x15
      - series: kvdock_epoch{job="kvdock", instance="b"}
        values: 1 1 2x25
    alert_rule_test:
      - {alertname: KvdockEpochsDiffer, eval_time: 9m, exp_alerts: []}
      - alertname: KvdockEpochsDiffer
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock}
            exp_annotations:
              summary: "Nodes disagree on the route table. Check etcd from the one with the lowest epoch."

  - name: the first corrupt block alerts, and only for a while
    interval: 1m
    input_series:
      - series: kvdock_items_total{job="kvdock", instance="a", op="recheck", status="corrupt"}
        values: _x5 1x60
      - series: kvdock_items_total{job="kvdock", instance="a", op="get", status="ok"}
        values: 0+5x65
    alert_rule_test:
      - {alertname: KvdockCorruptBlocks, eval_time: 45m, exp_alerts: []}
      - alertname: KvdockCorruptBlocks
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "Blocks on a failed their checksums. Check its memory and drives."

  - name: a counter at zero is quiet
    interval: 1m
    input_series:
      - series: kvdock_flash_bad_records_total{job="kvdock", instance="a"}
        values: 0x40 1x10
      - series: kvdock_flash_bad_records_total{job="kvdock", instance="b"}
        values: 0x50
    alert_rule_test:
      - {alertname: KvdockFlashBadRecords, eval_time: 10m, exp_alerts: []}
      - alertname: KvdockFlashBadRecords
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "a could not read records back from flash. Check its drives."

  - name: a failed device alerts at once
    interval: 1m
    input_series:
      - series: kvdock_flash_failed_logs{job="kvdock", instance="a"}
        values: 0x5 8x5
    alert_rule_test:
      - {alertname: KvdockFlashFailed, eval_time: 5m, exp_alerts: []}
      - alertname: KvdockFlashFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "A flash device of a is out of use until the node restarts."

  - name: a store that is emptied at a start alerts for a while
    interval: 1m
    input_series:
      - series: kvdock_emptied_total{job="kvdock", instance="a", cause="forked"}
        values: _x5 1x60
      - series: kvdock_emptied_total{job="kvdock", instance="a", cause="too_far_behind"}
        values: _x5 0x60
    alert_rule_test:
      - {alertname: KvdockStoreEmptied, eval_time: 45m, exp_alerts: []}
      - alertname: KvdockStoreEmptied
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a, cause: forked}
            exp_annotations:
              summary: "a dropped blocks that may not be current. See its audit log."

  - name: a prefix that is another node's alerts at once
    interval: 1m
    input_series:
      - series: kvdock_cold_tier_owned{job="kvdock", instance="a"}
        values: 1x5 0x5
    alert_rule_test:
      - {alertname: KvdockBucketNotOwned, eval_time: 5m, exp_alerts: []}
      - alertname: KvdockBucketNotOwned
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "The cold tier of a is off. Give it a prefix of its own."

  - name: only memory that stays held alerts
    interval: 1m
    input_series:
      - series: kvdock_quarantined_bytes{job="kvdock", instance="a"}
        values: 4096x5 0 4096x20
    alert_rule_test:
      - {alertname: KvdockMemoryQuarantined, eval_time: 5m, exp_alerts: []}
      - alertname: KvdockMemoryQuarantined
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "a holds memory for a transfer whose end is unknown."

  - name: a fall alerts, but not a ratio that was always low, or a nearly idle tenant
    interval: 1m
    input_series:
      - series: kvdock_hits_total{job="kvdock", instance="a", tenant="fell", op="lookup", tier="dram"}
        values: 0+900x120 108000x60
      - series: kvdock_misses_total{job="kvdock", instance="a", tenant="fell", op="lookup", cause="absent"}
        values: 0+100x120 13000+1000x60
      - series: kvdock_hits_total{job="kvdock", instance="a", tenant="low", op="lookup", tier="dram"}
        values: 0+50x180
      - series: kvdock_misses_total{job="kvdock", instance="a", tenant="low", op="lookup", cause="absent"}
        values: 0+950x180
      - series: kvdock_hits_total{job="kvdock", instance="a", tenant="idle", op="lookup", tier="dram"}
        values: 0+9x120 1080x60
      - series: kvdock_misses_total{job="kvdock", instance="a", tenant="idle", op="lookup", cause="absent"}
        values: 0+1x180
    alert_rule_test:
      - {alertname: KvdockHitRatioHalved, eval_time: 120m, exp_alerts: []}
      - alertname: KvdockHitRatioHalved
        eval_time: 160m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, tenant: fell}
            exp_annotations:
              summary: "fell hits less than half as often as over the last six hours."

  - name: 10% alerts, and 1% does not
    interval: 1m
    input_series:
      - series: kvdock_items_total{job="kvdock", instance="a", tenant="t", op="put", status="ok"}
        values: 0+90x30
      - series: kvdock_items_total{job="kvdock", instance="a", tenant="t", op="put", status="over_quota"}
        values: 0+10x30
      - series: kvdock_items_total{job="kvdock", instance="a", tenant="u", op="put", status="ok"}
        values: 0+99x30
      - series: kvdock_items_total{job="kvdock", instance="a", tenant="u", op="put", status="full"}
        values: 0+1x30
    alert_rule_test:
      - {alertname: KvdockPutsRefused, eval_time: 10m, exp_alerts: []}
      - alertname: KvdockPutsRefused
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, tenant: t}
            exp_annotations:
              summary: "Over 5% of puts by t find no room. Check caps, guarantees and pinned memory."

  - name: 10% of slow lookups alert, and 0.5% do not
    interval: 1m
    input_series:
      - series: kvdock_request_duration_seconds_bucket{job="kvdock", instance="a", op="lookup", le="0.01"}
        values: 0+900x20
      - series: kvdock_request_duration_seconds_bucket{job="kvdock", instance="a", op="lookup", le="0.1"}
        values: 0+1000x20
      - series: kvdock_request_duration_seconds_bucket{job="kvdock", instance="a", op="lookup", le="+Inf"}
        values: 0+1000x20
      - series: kvdock_request_duration_seconds_bucket{job="kvdock", instance="b", op="lookup", le="0.01"}
        values: 0+995x20
      - series: kvdock_request_duration_seconds_bucket{job="kvdock", instance="b", op="lookup", le="0.1"}
        values: 0+1000x20
      - series: kvdock_request_duration_seconds_bucket{job="kvdock", instance="b", op="lookup", le="+Inf"}
        values: 0+1000x20
    alert_rule_test:
      - {alertname: KvdockLookupsSlow, eval_time: 5m, exp_alerts: []}
      - alertname: KvdockLookupsSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "Over 1% of lookups on a take more than 50 ms."

  - name: steady refusals alert, and rare ones do not
    interval: 1m
    input_series:
      - series: kvdock_refused_handshakes_total{job="kvdock", instance="a", cause="bad_token"}
        values: 0+60x20
      - series: kvdock_refused_handshakes_total{job="kvdock", instance="a", cause="stalled"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: KvdockHandshakesRefused, eval_time: 5m, exp_alerts: []}
      - alertname: KvdockHandshakesRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, cause: bad_token}
            exp_annotations:
              summary: "Hosts are being refused: bad_token."

  - name: an erasure that does not end alerts
    interval: 1m
    input_series:
      - series: kvdock_erasing{job="kvdock", instance="a", tier="cold"}
        values: 1x400
    alert_rule_test:
      - {alertname: KvdockErasureStuck, eval_time: 1h, exp_alerts: []}
      - alertname: KvdockErasureStuck
        eval_time: 390m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a, tier: cold}
            exp_annotations:
              summary: "a still has erased bytes in cold. Look for a failed device or bucket in its log."

  - name: a bucket that is mostly down alerts, and a short outage or another node's prefix does not
    interval: 1m
    input_series:
      - series: kvdock_cold_tier_up{job="kvdock", instance="a"}
        values: 1x10 0 0 0 1x10 0x8 1 0x10
      - series: kvdock_cold_tier_owned{job="kvdock", instance="a"}
        values: 1x50
      - series: kvdock_cold_tier_up{job="kvdock", instance="b"}
        values: 0x50
      - series: kvdock_cold_tier_owned{job="kvdock", instance="b"}
        values: 0x50
    alert_rule_test:
      - {alertname: KvdockBucketDown, eval_time: 20m, exp_alerts: []}
      - alertname: KvdockBucketDown
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "a cannot write to its bucket. Its log says why."

  - name: reads that keep failing alert, and one burst does not
    interval: 1m
    input_series:
      - series: kvdock_cold_tier_errors_total{job="kvdock", instance="a"}
        values: 0 50x29 50+5x30
      - series: kvdock_cold_tier_up{job="kvdock", instance="a"}
        values: 1x60
    alert_rule_test:
      - {alertname: KvdockBucketErrors, eval_time: 20m, exp_alerts: []}
      - alertname: KvdockBucketErrors
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a}
            exp_annotations:
              summary: "Requests from a to its bucket keep failing. Its log says why."

  - name: a certificate that ends after 15 days alerts after one
    interval: 5m
    input_series:
      - series: kvdock_certificate_expiry_timestamp_seconds{job="kvdock", instance="a", file="tls_cert"}
        values: 1296000x310
    alert_rule_test:
      - {alertname: KvdockCertificateEndsSoon, eval_time: 23h, exp_alerts: []}
      - alertname: KvdockCertificateEndsSoon
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: warning, job: kvdock, instance: a, file: tls_cert}
            exp_annotations:
              summary: "A certificate in tls_cert of a ends within 14 days. Renew it."

  - name: a certificate that ends after 25 hours is critical after one
    interval: 1m
    input_series:
      - series: kvdock_certificate_expiry_timestamp_seconds{job="kvdock", instance="a", file="etcd_ca"}
        values: 90000x90
    alert_rule_test:
      - {alertname: KvdockCertificateEnding, eval_time: 55m, exp_alerts: []}
      - alertname: KvdockCertificateEnding
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: critical, job: kvdock, instance: a, file: etcd_ca}
            exp_annotations:
              summary: "A certificate in etcd_ca of a ends within a day, or has ended."
