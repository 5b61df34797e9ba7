apiVersion: v2
name: bayplan
description: Installs and configures bayplan on the nodes, a few at a time, and leaves no pod behind
version: 0.2.0
appVersion: 0.2.0
# For admission policies, and for the node's name in a service account's token.
kubeVersion: ">=1.30.0-0"
