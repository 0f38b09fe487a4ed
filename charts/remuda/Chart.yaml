apiVersion: v2
name: remuda
description: Runs Markdown plans through coding agents across many hosts, within a budget
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [agents, orchestration, grpc]
