# Scales a consumer's Deployment to the number of members that would help. See docs/autoscaling.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: dispatch
spec:
  scaleTargetRef:
    name: dispatch
  minReplicaCount: 1
  maxReplicaCount: 12
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Each change rebalances the group, and the verdict needs about a minute to follow.
        scaleUp:
          stabilizationWindowSeconds: 60
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: max(spatial_consumer_useful_members{job="geowatch", topic="spatial.validated", group="dispatch"})
        # The group members in one pod.
        threshold: "1"
        # By default KEDA reads an empty result as 0, and would scale in while the exporter is down.
        ignoreNullValues: "false"
