apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: lungserve
  labels:
    # Callers come through our own route, which has TLS.
    networking.kserve.io/visibility: cluster-local
  annotations:
    serving.kserve.io/deploymentMode: Standard
    serving.kserve.io/autoscalerClass: keda
spec:
  predictor:
    labels:
      app.kubernetes.io/name: lungserve
      app.kubernetes.io/instance: stable
    minReplicas: 2
    maxReplicas: 8
    autoScaling:
      metrics:
        - type: External
          external:
            metric:
              backend: prometheus
              serverAddress: http://prometheus-operated.monitoring.svc:9090
              # Each pod's mean time in the queue, in ms. Summed, as KEDA divides by the pods.
              query: >-
                sum(sum by (pod) (rate(nv_inference_queue_duration_us{job="triton", track="stable"}[1m]))
                / clamp_min(sum by (pod) (rate(nv_inference_request_success{job="triton", track="stable"}[1m])), 1))
                / 1000
            # KServe 0.21 reads `value`, and later releases the other two.
            target: {type: AverageValue, averageValue: "10", value: "10"}
    deploymentStrategy:
      type: RollingUpdate
      rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    # The pause before stopping, then 30 s each for nginx and Triton.
    terminationGracePeriodSeconds: 80
    automountServiceAccountToken: false
    enableServiceLinks: false
    securityContext:
      runAsNonRoot: true
      runAsUser: 1000
      runAsGroup: 1000
      seccompProfile: {type: RuntimeDefault}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {app.kubernetes.io/name: lungserve}
    volumes:
      - {name: store, emptyDir: {}}
      - {name: state, emptyDir: {}}
      - {name: tmp, emptyDir: {}}
    initContainers:
      - name: plans
        image: lungserve-server
        args: [stack, plans, --device, gpu]
        resources: &resources
          requests: {cpu: "4", memory: 8Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "8", memory: 8Gi, nvidia.com/gpu: "1"}
        securityContext: &confined
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: store, mountPath: /var/lib/lungserve/store}
          - {name: state, mountPath: /var/lib/lungserve/state}
          - {name: tmp, mountPath: /tmp}
    containers:
      - name: kserve-container
        image: lungserve-server
        # Admission control is per pod, so it grows with the number of pods.
        args:
          - stack
          - serve
          - --host=0.0.0.0
          - --port=8001
          - --status-port=8002
          - --max-in-flight=256
          - --max-bulk-in-flight=128
        env:
          - name: LUNGSERVE_TOKEN
            valueFrom:
              secretKeyRef: {name: lungserve-token, key: token}
        ports:
          - {name: h2c, containerPort: 8001, protocol: TCP}
          - {name: status, containerPort: 8002, protocol: TCP}
        resources: *resources
        securityContext: *confined
        volumeMounts:
          - {name: store, mountPath: /var/lib/lungserve/store, readOnly: true}
          - {name: state, mountPath: /var/lib/lungserve/state}
          - {name: tmp, mountPath: /tmp}
        startupProbe:
          httpGet: {path: /ready, port: 8002}
          periodSeconds: 5
          failureThreshold: 120
        readinessProbe:
          httpGet: {path: /ready, port: 8002}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 1
        # Longer than the container takes to replace a Triton by itself.
        livenessProbe:
          httpGet: {path: /ready, port: 8002}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 18
        lifecycle:
          # The gateway needs a moment to learn that this pod is leaving.
          preStop:
            exec: {command: [sleep, "10"]}
---
# Our own Service, to tell the gateway that the pods speak HTTP/2 without TLS.
apiVersion: v1
kind: Service
metadata:
  name: lungserve-grpc
spec:
  selector:
    app.kubernetes.io/name: lungserve
    app.kubernetes.io/instance: stable
  ports:
    - {name: grpc, port: 8001, targetPort: 8001, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lungserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: lungserve
      app.kubernetes.io/instance: stable
