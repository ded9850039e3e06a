"""The unprivileged agent between the daemon and Kubernetes' API. See docs/kubernetes.md."""
