apiVersion: v2
name: twinserve
description: An LLM inference server with separate prefill and decode tiers
type: application
version: 0.1.0
appVersion: 0.1.0
# The gateway's preStop hook is a sleep action.
kubeVersion: ">=1.30.0-0"
