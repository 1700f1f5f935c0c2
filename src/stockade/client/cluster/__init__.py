"""Many hosts behind Kubernetes. Each node is a `Remote`, and Kubernetes says which one a cell goes to."""
