# Alerts for geowatch. Test them with: promtool test rules rules_test.yml
#
# Series are grouped by `job`: give each cluster's exporters a job of their own.
# `runbook_url` is relative to the project's root: prefix it with wherever you serve the docs.
groups:
  - name: geowatch-lag
    rules:
      - alert: GeowatchSkewWithLag
        # Skew has no partition or group label, so the two sides must be matched on the topic.
        expr: |
          max by (job, topic, group) (spatial_consumer_lag) > 50000
          and on (job, topic) (spatial_partition_skew_cv > 0.5 or spatial_partition_peak_ratio > 2)
          unless on (job, topic, group) spatial_consumer_left == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.topic }} is skewed, and {{ $labels.group }} is {{ $value | humanize }} records behind on one partition."
          runbook_url: docs/runbook.md#skew-with-lag

      - alert: GeowatchLagSeconds
        expr: |
          max by (job, topic, group) (spatial_consumer_lag_seconds) > 300
          unless on (job, topic, group) spatial_consumer_left == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.group }} is {{ $value | humanizeDuration }} behind on {{ $labels.topic }}."
          runbook_url: docs/runbook.md#lag-in-seconds

      - alert: GeowatchUnderScaled
        expr: max by (job, topic, group) (spatial_consumer_verdict{verdict="under_scaled"}) == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.group }} is falling behind on most partitions of {{ $labels.topic }}."
          runbook_url: docs/runbook.md#under-scaled

      - alert: GeowatchSlowConsumer
        expr: max by (job, topic, group) (spatial_consumer_verdict{verdict="slow_consumer"}) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A consumer of {{ $labels.group }} is falling behind on {{ $labels.topic }}."
          runbook_url: docs/runbook.md#slow-consumer

      - alert: GeowatchStalled
        # One alert for both verdicts: a consumer in a crash loop alternates between them.
        expr: max by (job, topic, group) (spatial_consumer_verdict{verdict=~"stalled|stopped"}) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Records wait on {{ $labels.topic }}, and {{ $labels.group }} is not committing them."
          runbook_url: docs/runbook.md#stalled-or-stopped

      - alert: GeowatchRetentionRisk
        # Under an hour is left, and less than the record has already waited. The second test keeps
        # a topic with short retention quiet while its consumers keep up.
        expr: |
          min by (job, topic, group) (
            spatial_consumer_retention_seconds < 3600
            and (spatial_consumer_retention_seconds < spatial_consumer_lag_seconds or spatial_consumer_retention_seconds == 0)
          )
          unless on (job, topic, group) spatial_consumer_left == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "In {{ $value | humanizeDuration }}, retention deletes records of {{ $labels.topic }} that {{ $labels.group }} has not read."
          runbook_url: docs/runbook.md#retention-risk

      - alert: GeowatchPartitionsUnreadable
        expr: min by (job, topic) (spatial_topic_unreadable_partitions) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.topic }} do not answer, so their lag is unknown."
          runbook_url: docs/runbook.md#partitions-unreadable

  - name: geowatch-validator
    rules:
      - alert: GeowatchRejectionsStepped
        # The rejected share is three times that of the hour before, and 2 points more.
        expr: |
          sum by (job) (rate(spatial_validator_events_total{outcome="rejected"}[5m]))
            / sum by (job) (rate(spatial_validator_events_total[5m]))
          > 0.02 + 3 * sum by (job) (rate(spatial_validator_events_total{outcome="rejected"}[1h] offset 30m))
            / sum by (job) (rate(spatial_validator_events_total[1h] offset 30m))
          and sum by (job) (increase(spatial_validator_events_total{outcome="rejected"}[5m])) > 20
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The validator now rejects {{ $value | humanizePercentage }} of events, far more than before."
          runbook_url: docs/runbook.md#step-in-rejections

      - alert: GeowatchOutsideAreasRising
        expr: |
          sum by (job) (rate(spatial_validator_rejections_total{rule="STR_AOI_001"}[15m]))
            / sum by (job) (rate(spatial_validator_events_total[15m]))
          > 0.005 + 2 * sum by (job) (rate(spatial_validator_rejections_total{rule="STR_AOI_001"}[6h] offset 1h))
            / sum by (job) (rate(spatial_validator_events_total[6h] offset 1h))
          and sum by (job) (increase(spatial_validator_rejections_total{rule="STR_AOI_001"}[15m])) > 20
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of events lie outside every area: the layer may be stale."
          runbook_url: docs/runbook.md#rise-in-events-outside-the-areas

      - alert: GeowatchLayerStale
        expr: max by (job) (spatial_validator_layer_stale) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The areas file cannot be loaded, so the validator keeps an older layer.
          runbook_url: docs/runbook.md#stale-layer

      - alert: GeowatchValidatorPaused
        expr: max by (job) (spatial_validator_paused) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The validator is holding events back.
          runbook_url: docs/runbook.md#validator-paused

  - name: geowatch-salting
    rules:
      - alert: GeowatchSaltNotAdopted
        expr: max by (job, topic) (spatial_salt_adoption{state=~"none|partial"}) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Producers of {{ $labels.topic }} do not all follow the salted set."
          runbook_url: docs/runbook.md#salt-not-adopted

  - name: geowatch-exporter
    rules:
      - alert: GeowatchExporterStale
        expr: geowatch_up == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has no recent poll of the broker, so its lag alerts cannot fire."
          runbook_url: docs/runbook.md#exporter-stale

      - alert: GeowatchExporterAbsent
        # A job that was there within the day and is gone, or none at all; or one target of several that
        # does not answer, since a validator's exporter must not hide the monitor's death.
        expr: |
          (group by (job) (last_over_time(geowatch_up[1d])) unless group by (job) (geowatch_up))
          or absent_over_time(geowatch_up[1d])
          or (
            group by (job, instance) (last_over_time(geowatch_up[1d]))
            and on (job, instance) up == 0
            and on (job) geowatch_up
          )
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: '{{ or $labels.instance "geowatch" }} is not being scraped, so its alerts cannot fire.'
          runbook_url: docs/runbook.md#exporter-absent
