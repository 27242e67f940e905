# The HTTP API, which decodes and preprocesses files for callers that do not use the Python client.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lungserve-api
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: lungserve-api}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: lungserve-api}
    spec:
      # The pre-stop pause, then 30 s for the running requests.
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: lungserve-api}
      volumes:
        # In memory, so that nothing derived from an upload reaches the node's disk.
        - {name: tmp, emptyDir: {medium: Memory}}
        - {name: ca, secret: {secretName: lungserve-ca, optional: true}}
      containers:
        - name: api
          image: lungserve-app
          args: [gateway, --host=0.0.0.0, --port=8080, --workers=4]
          envFrom:
            - configMapRef: {name: lungserve-api}
          env:
            - name: LUNGSERVE_TOKEN
              valueFrom:
                secretKeyRef: {name: lungserve-token, key: token}
            - name: LUNGSERVE_API_TOKEN
              valueFrom:
                secretKeyRef: {name: lungserve-token, key: token}
          ports:
            - {name: http, containerPort: 8080, protocol: TCP}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: ca, mountPath: /secrets/ca, readOnly: true}
          startupProbe:
            httpGet: {path: /v1/health/live, port: 8080}
            periodSeconds: 5
            failureThreshold: 24
          readinessProbe:
            httpGet: {path: /v1/health/ready, port: 8080}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v1/health/live, port: 8080}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
---
apiVersion: v1
kind: Service
metadata:
  name: lungserve-api
spec:
  selector:
    app.kubernetes.io/name: lungserve-api
  ports:
    - {name: http, port: 8080, targetPort: 8080}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: lungserve-api
spec:
  parentRefs: [{name: lungserve, sectionName: https}]
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      # The upload of a large volume can outlast a controller's default timeout.
      timeouts: {request: 300s}
      backendRefs:
        - {name: lungserve-api, port: 8080}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: lungserve-api
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: lungserve-api}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lungserve-api
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: lungserve-api}
