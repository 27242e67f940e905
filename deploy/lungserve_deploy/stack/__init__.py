"""The programs in the containers of `compose.yaml` and of the Kubernetes manifests."""
