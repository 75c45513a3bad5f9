# Each alert fires on its case, and stays quiet on the cases that only resemble it.
rule_files:
  - rules.yml
evaluation_interval: 1m
tests:
  - name: skew pages with a small lag too, once for two exporters, and names each cluster's own place
    interval: 1m
    input_series:
      - series: 'spatial_consumer_verdict{job="j", cluster="east", instance="a", topic="t", group="g", verdict="skewed"}'
        values: 1x30
      - series: 'spatial_consumer_verdict{job="j", cluster="east", instance="b", topic="t", group="g", verdict="skewed"}'
        values: 1x30
      - series: 'spatial_consumer_lag{job="j", cluster="east", instance="a", topic="t", group="g", partition="0"}'
        values: 900x30
      - series: 'spatial_consumer_cause{job="j", cluster="east", instance="a", topic="t", group="g", verdict="skewed", level="critical", cause="hot_partition"}'
        values: 1x7 stale
      - series: 'spatial_consumer_cause{job="j", cluster="east", instance="a", topic="t", group="g", verdict="skewed", level="critical", cause="hot_cell", place="Midtown"}'
        values: _x8 1x20
      - series: 'spatial_consumer_cause{job="j", cluster="east", instance="b", topic="t", group="g", verdict="skewed", level="critical", cause="hot_cell", place="Midtown"}'
        values: 1x30
      - series: 'spatial_consumer_verdict{job="j", cluster="west", topic="t", group="g", verdict="skewed"}'
        values: 1x30
      - series: 'spatial_consumer_cause{job="j", cluster="west", topic="t", group="g", verdict="skewed", level="critical", cause="shared_consumer"}'
        values: 1x30
      - series: 'spatial_partition_skew_cv{job="j", topic="rare-commits"}'
        values: 0.8x30
      - series: 'spatial_consumer_lag{job="j", topic="rare-commits", group="g", partition="0"}'
        values: 60000x30
      - series: 'spatial_consumer_verdict{job="j", topic="rare-commits", group="g", verdict="skewed"}'
        values: 0x30
    alert_rule_test:
      - {alertname: GeowatchSkewWithLag, eval_time: 9m, exp_alerts: []}
      - alertname: GeowatchSkewWithLag
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, cluster: east, topic: t, group: g}
            exp_annotations:
              summary: "g is falling behind on t, which is skewed by Midtown."
              description: "The cause is hot_cell (Midtown): see docs/runbook.md#hot_cell"
              runbook_url: docs/runbook.md#skew-with-lag
          - exp_labels: {severity: critical, job: j, cluster: west, topic: t, group: g}
            exp_annotations:
              summary: "g is falling behind on t, which is skewed."
              description: "The cause is shared_consumer: see docs/runbook.md#shared_consumer"
              runbook_url: docs/runbook.md#skew-with-lag

  - name: lag in seconds
    interval: 1m
    input_series:
      - series: 'spatial_consumer_lag_seconds{job="j", topic="late", group="g", partition="0"}'
        values: 600x30
      - series: 'spatial_consumer_lag_seconds{job="j", topic="prompt", group="g", partition="0"}'
        values: 20x30
      - series: 'spatial_consumer_lag_seconds{job="j", topic="left", group="g", partition="0"}'
        values: 600x30
      - series: 'spatial_consumer_left{job="j", topic="left", group="g"}'
        values: 1x30
      - series: 'spatial_consumer_lag_seconds{job="j", topic="rare-commits", group="g", partition="0"}'
        values: 600x30
      - series: 'spatial_consumer_verdict{job="j", topic="rare-commits", group="g", verdict="healthy"}'
        values: 1x30
      - series: 'spatial_consumer_lag_seconds{job="j", topic="held", group="g", partition="0"}'
        values: 600x30
      - series: 'spatial_consumer_cause{job="j", topic="held", group="g", verdict="behind", level="ok", cause="handover"}'
        values: 1x30
      - series: 'spatial_consumer_verdict{job="j", topic="late", group="g", verdict="healthy"}'
        values: 0x30
      - series: 'spatial_consumer_verdict{job="j", cluster="other", topic="late", group="g", verdict="healthy"}'
        values: 1x30
    alert_rule_test:
      - {alertname: GeowatchLagSeconds, eval_time: 4m, exp_alerts: []}
      - alertname: GeowatchLagSeconds
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topic: late, group: g}
            exp_annotations:
              summary: "g is 10m 0s behind on late."
              description: Run geowatch status for the cause.
              runbook_url: docs/runbook.md#lag-in-seconds

  - name: under-scaled
    interval: 1m
    input_series:
      - series: 'spatial_consumer_verdict{job="j", topic="t", group="g", verdict="under_scaled"}'
        values: 1x14 0x10
      - series: 'spatial_consumer_verdict{job="j", topic="hot", group="g", verdict="under_scaled"}'
        values: 0x30
      - series: 'spatial_consumer_verdict{job="j", topic="hot", group="g", verdict="skewed"}'
        values: 1x30
    alert_rule_test:
      - {alertname: GeowatchUnderScaled, eval_time: 9m, exp_alerts: []}
      - {alertname: GeowatchUnderScaled, eval_time: 20m, exp_alerts: []}
      - alertname: GeowatchUnderScaled
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, topic: t, group: g}
            exp_annotations:
              summary: "g is falling behind on most partitions of t."
              description: Run geowatch status for the cause.
              runbook_url: docs/runbook.md#under-scaled

  - name: a slow consumer
    interval: 1m
    input_series:
      - series: 'spatial_consumer_verdict{job="j", topic="t", group="g", verdict="slow_consumer"}'
        values: 1x30
      - series: 'spatial_consumer_verdict{job="j", topic="fine", group="g", verdict="slow_consumer"}'
        values: 0x30
    alert_rule_test:
      - {alertname: GeowatchSlowConsumer, eval_time: 14m, exp_alerts: []}
      - alertname: GeowatchSlowConsumer
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topic: t, group: g}
            exp_annotations:
              summary: "A consumer of g is falling behind on t."
              runbook_url: docs/runbook.md#slow-consumer

  - name: stalled, also when it alternates with stopped
    interval: 1m
    input_series:
      - series: 'spatial_consumer_verdict{job="j", topic="t", group="g", verdict="stalled"}'
        values: 1 1 0 0 1 1 0 0
      - series: 'spatial_consumer_verdict{job="j", topic="t", group="g", verdict="stopped"}'
        values: 0 0 1 1 0 0 1 1
      - series: 'spatial_consumer_verdict{job="j", topic="brief", group="g", verdict="stalled"}'
        values: 0 1 1 0 0 0 0 0
      - series: 'spatial_consumer_cause{job="j", topic="t", group="g", verdict="stopped", level="critical", cause="rewinding"}'
        values: 1x7
    alert_rule_test:
      - {alertname: GeowatchStalled, eval_time: 4m, exp_alerts: []}
      - alertname: GeowatchStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, topic: t, group: g}
            exp_annotations:
              summary: "Records wait on t, and g is not committing them."
              description: "The cause is rewinding: see docs/runbook.md#rewinding"
              runbook_url: docs/runbook.md#stalled-or-stopped

  - name: a name with quotes does not break the look-up of the cause
    interval: 1m
    input_series:
      - series: 'spatial_consumer_verdict{job="j", topic="t", group="a\"} %s \\", verdict="stalled"}'
        values: 1x10
      - series: 'spatial_consumer_cause{job="j", topic="t", group="a\"} %s \\", verdict="stalled", level="critical", cause="open_transaction"}'
        values: 1x10
    alert_rule_test:
      - alertname: GeowatchStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, topic: t, group: 'a"} %s \'}
            exp_annotations:
              summary: 'Records wait on t, and a"} %s \ is not committing them.'
              description: "The cause is open_transaction: see docs/runbook.md#open_transaction"
              runbook_url: docs/runbook.md#stalled-or-stopped

  - name: lost records, unless the group has left the topic
    interval: 1m
    input_series:
      - series: 'spatial_consumer_recently_lost_records{job="j", topic="t", group="g"}'
        values: 0x4 1200x10 0x5
      - series: 'spatial_consumer_recently_lost_records{job="j", topic="left", group="g"}'
        values: 50x20
      - series: 'spatial_consumer_left{job="j", topic="left", group="g"}'
        values: 1x20
    alert_rule_test:
      - {alertname: GeowatchRecordsLost, eval_time: 4m, exp_alerts: []}
      - {alertname: GeowatchRecordsLost, eval_time: 18m, exp_alerts: []}
      - alertname: GeowatchRecordsLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topic: t, group: g}
            exp_annotations:
              summary: "1.2k records of t were deleted before g read them."
              runbook_url: docs/runbook.md#records_lost

  - name: retention risk
    interval: 1m
    input_series:
      - series: 'spatial_consumer_retention_seconds{job="j", topic="near", group="g", partition="0"}'
        values: 1800x30
      - series: 'spatial_consumer_lag_seconds{job="j", topic="near", group="g", partition="0"}'
        values: 84600x30
      - series: 'spatial_consumer_retention_seconds{job="j", topic="losing", group="g", partition="0"}'
        values: 0x30
      - series: 'spatial_consumer_retention_seconds{job="j", topic="far", group="g", partition="0"}'
        values: 40000x30
      - series: 'spatial_consumer_lag_seconds{job="j", topic="far", group="g", partition="0"}'
        values: 46400x30
      - series: 'spatial_consumer_retention_seconds{job="j", topic="short", group="g", partition="0"}'
        values: 598x30
      - series: 'spatial_consumer_lag_seconds{job="j", topic="short", group="g", partition="0"}'
        values: 2x30
      - series: 'spatial_consumer_retention_seconds{job="j", topic="left", group="g", partition="0"}'
        values: 0x30
      - series: 'spatial_consumer_left{job="j", topic="left", group="g"}'
        values: 1x30
    alert_rule_test:
      - {alertname: GeowatchRetentionRisk, eval_time: 1m, exp_alerts: []}
      - alertname: GeowatchRetentionRisk
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, topic: near, group: g}
            exp_annotations:
              summary: "In 30m 0s, retention deletes records of near that g has not read."
              runbook_url: docs/runbook.md#retention-risk
          - exp_labels: {severity: critical, job: j, topic: losing, group: g}
            exp_annotations:
              summary: "In 0s, retention deletes records of losing that g has not read."
              runbook_url: docs/runbook.md#retention-risk

  - name: partitions that do not answer
    interval: 1m
    input_series:
      - series: 'spatial_topic_unreadable_partitions{job="j", topic="t"}'
        values: 2x30
      - series: 'spatial_topic_unreadable_partitions{job="j", topic="election"}'
        values: 0 2 0x28
    alert_rule_test:
      - {alertname: GeowatchPartitionsUnreadable, eval_time: 4m, exp_alerts: []}
      - alertname: GeowatchPartitionsUnreadable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topic: t}
            exp_annotations:
              summary: "2 partitions of t do not answer, so their lag is unknown."
              runbook_url: docs/runbook.md#partitions-unreadable

  - name: a critical share of rejections, also when the main rule changes
    interval: 1m
    input_series:
      - series: 'spatial_pipeline_cause{job="j", topic="raw", level="critical", cause="rejections", rule="STR_CRS_001"}'
        values: 1x2 stale
      - series: 'spatial_pipeline_cause{job="j", topic="raw", level="critical", cause="rejections", rule="STR_AOI_001"}'
        values: _x3 1x10
      - series: 'spatial_pipeline_cause{job="some", topic="raw", level="warning", cause="rejections", rule="STR_AOI_001"}'
        values: 1x10
      - series: 'spatial_pipeline_cause{job="held", topic="raw", level="ok", cause="handover"}'
        values: 1x10
    alert_rule_test:
      - {alertname: GeowatchRejectionsHigh, eval_time: 4m, exp_alerts: []}
      - alertname: GeowatchRejectionsHigh
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: j}
            exp_annotations:
              summary: "The validator rejects a large share of the events."
              description: "Events of raw fail the rule STR_AOI_001."
              runbook_url: docs/runbook.md#rejections

  - name: a step in rejections, but not a high steady share or a trickle
    interval: 1m
    input_series:
      - series: 'spatial_validator_events_total{job="j", outcome="valid"}'
        values: 0+990x100 99750+750x30
      - series: 'spatial_validator_events_total{job="j", outcome="rejected"}'
        values: 0+10x100 1250+250x30
      - series: 'spatial_validator_events_total{job="steady", outcome="valid"}'
        values: 0+750x130
      - series: 'spatial_validator_events_total{job="steady", outcome="rejected"}'
        values: 0+250x130
      - series: 'spatial_validator_events_total{job="trickle", outcome="valid"}'
        values: 0+3x130
      - series: 'spatial_validator_events_total{job="trickle", outcome="rejected"}'
        values: 0x100 1+1x30
    alert_rule_test:
      - {alertname: GeowatchRejectionsStepped, eval_time: 100m, exp_alerts: []}
      - alertname: GeowatchRejectionsStepped
        eval_time: 112m
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations:
              summary: "The validator now rejects 25% of events, far more than before."
              runbook_url: docs/runbook.md#step-in-rejections

  - name: a rise in events outside the areas, but not in other rules
    interval: 1m
    input_series:
      - series: 'spatial_validator_events_total{job="j", outcome="valid"}'
        values: 0+990x100 99950+950x60
      - series: 'spatial_validator_events_total{job="j", outcome="rejected"}'
        values: 0+10x100 1050+50x60
      - series: 'spatial_validator_rejections_total{job="j", rule="STR_AOI_001"}'
        values: 0+10x100 1050+50x60
      - series: 'spatial_validator_events_total{job="other", outcome="valid"}'
        values: 0+990x100 99950+950x60
      - series: 'spatial_validator_events_total{job="other", outcome="rejected"}'
        values: 0+10x100 1050+50x60
      - series: 'spatial_validator_rejections_total{job="other", rule="STR_AOI_001"}'
        values: 0+10x160
      - series: 'spatial_validator_rejections_total{job="other", rule="STR_CRS_001"}'
        values: 0x100 40+40x60
    alert_rule_test:
      - {alertname: GeowatchOutsideAreasRising, eval_time: 100m, exp_alerts: []}
      - alertname: GeowatchOutsideAreasRising
        eval_time: 135m
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations:
              summary: "5% of events lie outside every area: the layer may be stale."
              runbook_url: docs/runbook.md#rise-in-events-outside-the-areas

  - name: a stale layer
    interval: 1m
    input_series:
      - series: 'spatial_validator_layer_stale{job="j"}'
        values: 1x40 0x10
    alert_rule_test:
      - {alertname: GeowatchLayerStale, eval_time: 29m, exp_alerts: []}
      - {alertname: GeowatchLayerStale, eval_time: 45m, exp_alerts: []}
      - alertname: GeowatchLayerStale
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations:
              summary: "The areas file cannot be loaded, so the validator keeps an older layer."
              runbook_url: docs/runbook.md#stale-layer

  - name: a paused validator
    interval: 1m
    input_series:
      - series: 'spatial_validator_paused{job="j"}'
        values: 0x5 1x10
      - series: 'spatial_pipeline_cause{job="j", topic="raw", level="critical", cause="breaker", rule="STR_CRS_001"}'
        values: _x6 1x10
    alert_rule_test:
      - {alertname: GeowatchValidatorPaused, eval_time: 5m, exp_alerts: []}
      - alertname: GeowatchValidatorPaused
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, job: j}
            exp_annotations:
              summary: "The validator is holding events back."
              description: "Events of raw fail the rule STR_CRS_001."
              runbook_url: docs/runbook.md#validator-paused

  - name: salt that is followed by none and then by some
    interval: 1m
    input_series:
      - series: 'spatial_salt_adoption{job="j", topic="t", state="none"}'
        values: 1x8 0x20
      - series: 'spatial_salt_adoption{job="j", topic="t", state="partial"}'
        values: 0x8 1x20
      - series: 'spatial_salt_adoption{job="j", topic="rollout", state="partial"}'
        values: 1x5 0x20
      - series: 'spatial_salt_adoption{job="j", topic="rollout", state="full"}'
        values: 0x5 1x20
    alert_rule_test:
      - {alertname: GeowatchSaltNotAdopted, eval_time: 14m, exp_alerts: []}
      - alertname: GeowatchSaltNotAdopted
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topic: t}
            exp_annotations:
              summary: "Producers of t do not all follow the salted set."
              runbook_url: docs/runbook.md#salt-not-adopted

  - name: the validator's lost records, also if they are found before the first scrape
    interval: 1m
    input_series:
      - series: 'spatial_validator_lost_records_total{job="j"}'
        values: 0x69 40x80
      - series: 'spatial_validator_lost_records_total{job="started"}'
        values: _x70 40x80
    alert_rule_test:
      - {alertname: GeowatchValidatorLostRecords, eval_time: 69m, exp_alerts: []}
      - {alertname: GeowatchValidatorLostRecords, eval_time: 135m, exp_alerts: []}
      - alertname: GeowatchValidatorLostRecords
        eval_time: 71m
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations: &lost
              summary: "Events were deleted from the validator's input before it read them."
              runbook_url: docs/runbook.md#records_lost
          - exp_labels: {severity: warning, job: started}
            exp_annotations: *lost

  - name: a reset of the validator's input, other than by retention
    interval: 1m
    input_series:
      - series: 'spatial_validator_input_resets_total{job="j", reason="truncated"}'
        values: 0x4 1x5
      - series: 'spatial_validator_input_resets_total{job="j", reason="expired"}'
        values: 0x4 1x5
      - series: 'spatial_validator_input_resets_total{job="j", reason="recreated"}'
        values: 0x10
    alert_rule_test:
      - {alertname: GeowatchValidatorInputReset, eval_time: 4m, exp_alerts: []}
      - alertname: GeowatchValidatorInputReset
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, reason: truncated}
            exp_annotations:
              summary: "The validator could not continue at its commit (truncated), so its input may have a gap."
              runbook_url: docs/runbook.md#input-reset

  - name: a handover that timed out, but not one that holds records
    interval: 1m
    input_series:
      - series: 'spatial_validator_handover_partitions{job="j", phase="holding"}'
        values: 2x9 0x10
      - series: 'spatial_validator_handover_partitions{job="j", phase="abandoned"}'
        values: 0x9 2x10
    alert_rule_test:
      - {alertname: GeowatchHandoverAbandoned, eval_time: 14m, exp_alerts: []}
      - alertname: GeowatchHandoverAbandoned
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations:
              summary: "A handover timed out, so 2 input partitions do not use the newest salted set."
              runbook_url: docs/runbook.md#handover-abandoned

  - name: auto_salt that stopped itself, but not one that a person switched off
    interval: 1m
    input_series:
      - series: 'spatial_auto_salt{job="j", topic="t", state="stopped"}'
        values: 0x4 1x5
      - series: 'spatial_auto_salt{job="j", topic="manual", state="off"}'
        values: 1x10
    alert_rule_test:
      - {alertname: GeowatchAutoSaltStopped, eval_time: 4m, exp_alerts: []}
      - alertname: GeowatchAutoSaltStopped
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topic: t}
            exp_annotations:
              summary: "auto_salt has stopped on t, because a change missed its prediction."
              runbook_url: docs/runbook.md#auto_salt-stopped

  - name: an exporter without a recent poll
    interval: 1m
    input_series:
      - series: 'geowatch_up{job="j", instance="a"}'
        values: 1x5 0x10
      - series: 'geowatch_up{job="j", instance="b"}'
        values: 1x5 0 1x10
    alert_rule_test:
      - {alertname: GeowatchExporterStale, eval_time: 5m, exp_alerts: []}
      - alertname: GeowatchExporterStale
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a}
            exp_annotations:
              summary: "a has no recent poll of the broker, so its lag alerts cannot fire."
              runbook_url: docs/runbook.md#exporter-stale

  - name: one job of two disappears; a replaced instance does not count
    interval: 1m
    input_series:
      - series: 'geowatch_up{job="j", instance="a"}'
        values: 1x5 stale
      - series: 'geowatch_up{job="k", instance="old"}'
        values: 1x5 stale
      - series: 'geowatch_up{job="k", instance="new"}'
        values: _x6 1x20
    alert_rule_test:
      - {alertname: GeowatchExporterAbsent, eval_time: 5m, exp_alerts: []}
      - alertname: GeowatchExporterAbsent
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: j}
            exp_annotations:
              summary: "geowatch is not being scraped, so its alerts cannot fire."
              runbook_url: docs/runbook.md#exporter-absent

  - name: the monitor dies beside a validator; another kind of target does not count
    interval: 1m
    input_series:
      - series: 'geowatch_up{job="j", instance="monitor"}'
        values: 1x5 stale
      - series: 'up{job="j", instance="monitor"}'
        values: 1x5 0x20
      - series: 'geowatch_up{job="j", instance="validator"}'
        values: 1x25
      - series: 'up{job="j", instance="validator"}'
        values: 1x25
      - series: 'up{job="j", instance="other"}'
        values: 0x25
    alert_rule_test:
      - {alertname: GeowatchExporterAbsent, eval_time: 7m, exp_alerts: []}
      - alertname: GeowatchExporterAbsent
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: monitor}
            exp_annotations:
              summary: "monitor is not being scraped, so its alerts cannot fire."
              runbook_url: docs/runbook.md#exporter-absent

  - name: one cluster of a job disappears; an exporter that moves to another node does not count
    interval: 1m
    input_series:
      - series: 'geowatch_up{job="j", cluster="east", instance="a"}'
        values: 1x5 stale
      - series: 'geowatch_up{job="j", cluster="west", instance="old", node="n1"}'
        values: 1x5 stale
      - series: 'geowatch_up{job="j", cluster="west", instance="new", node="n2"}'
        values: _x6 1x20
    alert_rule_test:
      - alertname: GeowatchExporterAbsent
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, cluster: east}
            exp_annotations:
              summary: "geowatch is not being scraped, so its alerts cannot fire."
              runbook_url: docs/runbook.md#exporter-absent

  - name: no exporter was ever scraped
    interval: 1m
    input_series:
      - series: 'up{job="j"}'
        values: 0x10
    alert_rule_test:
      - {alertname: GeowatchExporterAbsent, eval_time: 2m, exp_alerts: []}
      - alertname: GeowatchExporterAbsent
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "geowatch is not being scraped, so its alerts cannot fire."
              runbook_url: docs/runbook.md#exporter-absent
