# The base, and a second deployment that answers a fraction of the calls.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lungserve
resources: [../base, predictor, any.yaml]
patches:
  - path: route.yaml
