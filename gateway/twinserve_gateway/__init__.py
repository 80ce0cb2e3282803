"""The gateway: REST and gRPC fronts, text in and out, and routing."""
