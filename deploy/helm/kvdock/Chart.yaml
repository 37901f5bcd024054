apiVersion: v2
name: kvdock
description: A shared KV-cache tier for LLM inference
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
