apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lungserve
resources: [../predictor, api.yaml, routing.yaml, monitoring.yaml]
# The `server` and `app` targets of deploy/Dockerfile. Never push a tag twice: nodes keep the
# first image, and the pods are not updated.
images:
  - {name: lungserve-server, newName: registry.example.com/lungserve-server, newTag: build-1}
  - {name: lungserve-app, newName: registry.example.com/lungserve-app, newTag: build-1}
configMapGenerator:
  - name: lungserve-api
    literals:
      # The name in the gateway's certificate. Through the gateway, each call is balanced, reaches
      # new pods at once, and follows the canary's weights.
      - LUNGSERVE_URL=grpcs://lungserve.example.com:443
      # For a private CA: /secrets/ca/ca.crt, from the Secret lungserve-ca.
      - LUNGSERVE_CA=
