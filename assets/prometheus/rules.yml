# Alerts for geowatch. Test them with: promtool test rules rules_test.yml
#
# An alert keeps all labels of its target, such as `job` and `cluster`, except `instance` and `pod`. So several
# exporters of one cluster give one alert. Give each cluster its own job, or a label of its own.
# `runbook_url` is relative to the project's root: prefix it with wherever you serve the docs.
#
# A cause can change during an incident. As a label, it would restart `for` and page again, so the annotations
# look it up, by the alert's own labels.
groups:
  - name: geowatch-lag
    rules:
      - alert: GeowatchSkewWithLag
        # The verdict measures lag in time, so a small topic that is minutes behind also pages.
        expr: max without (instance, pod, verdict) (spatial_consumer_verdict{verdict="skewed"}) == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.group }} is falling behind on {{ $labels.topic }}, which is skewed
            {{- $match := "" }}{{ range $name, $value := $labels }}{{ $match = printf "%s%s=%q," $match $name $value }}{{ end }}
            {{- range printf "topk(1, spatial_consumer_cause{%splace!=''})" $match | query }} by {{ .Labels.place }}{{ end }}.
          description: &group_cause >-
            {{ $match := "" }}{{ range $name, $value := $labels }}{{ $match = printf "%s%s=%q," $match $name $value }}{{ end }}
            {{- range printf "topk(1, spatial_consumer_cause{%s})" $match | query -}}
            The cause is {{ .Labels.cause }}{{ with .Labels.place }} ({{ . }}){{ end }}: see docs/runbook.md#{{ .Labels.cause }}
            {{- else }}Run geowatch status for the cause.{{ end }}
          runbook_url: docs/runbook.md#skew-with-lag

      - alert: GeowatchLagSeconds
        # A healthy group can look minutes behind, if it commits rarely or waits for long transactions.
        expr: |
          max without (instance, pod, partition) (spatial_consumer_lag_seconds) > 300
          unless ignoring (instance, pod) spatial_consumer_left == 1
          unless ignoring (instance, pod, verdict) spatial_consumer_verdict{verdict="healthy"} == 1
          unless ignoring (instance, pod, verdict, cause, level, place) spatial_consumer_cause{cause="handover"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.group }} is {{ $value | humanizeDuration }} behind on {{ $labels.topic }}."
          description: *group_cause
          runbook_url: docs/runbook.md#lag-in-seconds

      - alert: GeowatchUnderScaled
        expr: max without (instance, pod, verdict) (spatial_consumer_verdict{verdict="under_scaled"}) == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.group }} is falling behind on most partitions of {{ $labels.topic }}."
          description: *group_cause
          runbook_url: docs/runbook.md#under-scaled

      - alert: GeowatchSlowConsumer
        expr: max without (instance, pod, verdict) (spatial_consumer_verdict{verdict="slow_consumer"}) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A consumer of {{ $labels.group }} is falling behind on {{ $labels.topic }}."
          runbook_url: docs/runbook.md#slow-consumer

      - alert: GeowatchStalled
        # One alert for both verdicts: a consumer in a crash loop alternates between them.
        expr: max without (instance, pod, verdict) (spatial_consumer_verdict{verdict=~"stalled|stopped"}) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Records wait on {{ $labels.topic }}, and {{ $labels.group }} is not committing them."
          description: *group_cause
          runbook_url: docs/runbook.md#stalled-or-stopped

      - alert: GeowatchRetentionRisk
        # Under an hour is left, and less than the record has already waited. The second test keeps
        # a topic with short retention quiet while its consumers keep up.
        expr: |
          min without (instance, pod, partition) (
            spatial_consumer_retention_seconds < 3600
            and (spatial_consumer_retention_seconds < spatial_consumer_lag_seconds or spatial_consumer_retention_seconds == 0)
          )
          unless ignoring (instance, pod) spatial_consumer_left == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "In {{ $value | humanizeDuration }}, retention deletes records of {{ $labels.topic }} that {{ $labels.group }} has not read."
          runbook_url: docs/runbook.md#retention-risk

      - alert: GeowatchRecordsLost
        # The gauge stays above 0 for an hour, so the alert also fires if the group has already caught up.
        expr: |
          max without (instance, pod) (spatial_consumer_recently_lost_records) > 0
          unless ignoring (instance, pod) spatial_consumer_left == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanize }} records of {{ $labels.topic }} were deleted before {{ $labels.group }} read them."
          runbook_url: docs/runbook.md#records_lost

      - alert: GeowatchPartitionsUnreadable
        expr: min without (instance, pod) (spatial_topic_unreadable_partitions) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.topic }} do not answer, so their lag is unknown."
          runbook_url: docs/runbook.md#partitions-unreadable

  - name: geowatch-validator
    rules:
      - alert: GeowatchRejectionsHigh
        # The exporter's `monitor.rejections_critical` sets the share, so this agrees with `geowatch status`.
        expr: |
          max without (instance, pod, cause, level, rule, topic) (spatial_pipeline_cause{cause="rejections", level="critical"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The validator rejects a large share of the events.
          description: &pipeline_rule >-
            {{ $match := "" }}{{ range $name, $value := $labels }}{{ $match = printf "%s%s=%q," $match $name $value }}{{ end }}
            {{- range printf "topk(1, spatial_pipeline_cause{%srule!=''})" $match | query -}}
            Events of {{ .Labels.topic }} fail the rule {{ .Labels.rule }}.
            {{- else }}Run geowatch status for the cause.{{ end }}
          runbook_url: docs/runbook.md#rejections

      - alert: GeowatchRejectionsStepped
        # The rejected share is three times that of the hour before, and 2 points more.
        expr: |
          sum without (instance, pod, outcome) (rate(spatial_validator_events_total{outcome="rejected"}[5m]))
            / sum without (instance, pod, outcome) (rate(spatial_validator_events_total[5m]))
          > 0.02 + 3 * sum without (instance, pod, outcome) (rate(spatial_validator_events_total{outcome="rejected"}[1h] offset 30m))
            / sum without (instance, pod, outcome) (rate(spatial_validator_events_total[1h] offset 30m))
          and sum without (instance, pod, outcome) (increase(spatial_validator_events_total{outcome="rejected"}[5m])) > 20
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The validator now rejects {{ $value | humanizePercentage }} of events, far more than before."
          runbook_url: docs/runbook.md#step-in-rejections

      - alert: GeowatchOutsideAreasRising
        expr: |
          sum without (instance, pod, rule) (rate(spatial_validator_rejections_total{rule="STR_AOI_001"}[15m]))
            / sum without (instance, pod, outcome) (rate(spatial_validator_events_total[15m]))
          > 0.005 + 2 * sum without (instance, pod, rule) (rate(spatial_validator_rejections_total{rule="STR_AOI_001"}[6h] offset 1h))
            / sum without (instance, pod, outcome) (rate(spatial_validator_events_total[6h] offset 1h))
          and sum without (instance, pod, rule) (increase(spatial_validator_rejections_total{rule="STR_AOI_001"}[15m])) > 20
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of events lie outside every area: the layer may be stale."
          runbook_url: docs/runbook.md#rise-in-events-outside-the-areas

      - alert: GeowatchLayerStale
        expr: max without (instance, pod) (spatial_validator_layer_stale) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The areas file cannot be loaded, so the validator keeps an older layer.
          runbook_url: docs/runbook.md#stale-layer

      - alert: GeowatchValidatorPaused
        expr: max without (instance, pod) (spatial_validator_paused) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The validator is holding events back.
          description: *pipeline_rule
          runbook_url: docs/runbook.md#validator-paused

      - alert: GeowatchValidatorLostRecords
        # A worker often finds a gap as it starts, before the first scrape. `increase` does not see that first value.
        expr: |
          sum without (instance, pod) (
            increase(spatial_validator_lost_records_total[1h]) > 0
            or (spatial_validator_lost_records_total > 0 unless spatial_validator_lost_records_total offset 1h)
          )
        labels:
          severity: warning
        annotations:
          summary: Events were deleted from the validator's input before it read them.
          runbook_url: docs/runbook.md#records_lost

      - alert: GeowatchValidatorInputReset
        # The reason `expired` is the alert above.
        expr: |
          sum without (instance, pod) (
            increase(spatial_validator_input_resets_total{reason!="expired"}[1h]) > 0
            or (spatial_validator_input_resets_total{reason!="expired"} > 0 unless spatial_validator_input_resets_total offset 1h)
          )
        labels:
          severity: warning
        annotations:
          summary: "The validator could not continue at its commit ({{ $labels.reason }}), so its input may have a gap."
          runbook_url: docs/runbook.md#input-reset

  - name: geowatch-salting
    rules:
      - alert: GeowatchSaltNotAdopted
        expr: max without (instance, pod, state) (spatial_salt_adoption{state=~"none|partial"}) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Producers of {{ $labels.topic }} do not all follow the salted set."
          runbook_url: docs/runbook.md#salt-not-adopted

      - alert: GeowatchHandoverAbandoned
        expr: max without (instance, pod, phase) (spatial_validator_handover_partitions{phase="abandoned"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A handover timed out, so {{ $value }} input partitions do not use the newest salted set."
          runbook_url: docs/runbook.md#handover-abandoned

      - alert: GeowatchAutoSaltStopped
        expr: max without (instance, pod, state) (spatial_auto_salt{state="stopped"}) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "auto_salt has stopped on {{ $labels.topic }}, because a change missed its prediction."
          runbook_url: docs/runbook.md#auto_salt-stopped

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
        # A target that was an exporter within the day does not answer; or a cluster's exporters have all left
        # the list of targets; or there is no exporter at all. The second test names the labels that it matches,
        # because other labels, such as a node or a revision, change when an exporter is only replaced.
        expr: |
          (last_over_time(geowatch_up[1d]) unless geowatch_up) and on (job, instance) up == 0
          or on (job, cluster, env, namespace, region) (
            group without (instance, pod) (last_over_time(geowatch_up[1d]))
            unless on (job, cluster, env, namespace, region) geowatch_up
          )
          or absent_over_time(geowatch_up[1d])
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: '{{ or $labels.instance "geowatch" }} is not being scraped, so its alerts cannot fire.'
          runbook_url: docs/runbook.md#exporter-absent
