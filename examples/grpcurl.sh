#!/bin/sh
# Calls a Twinserve server with grpcurl: sh examples/grpcurl.sh [HOST:PORT]
set -eu
address=${1:-localhost:50051}

grpcurl -plaintext "$address" list
grpcurl -plaintext "$address" grpc.health.v1.Health/Check

grpcurl -plaintext -max-time 60 -d '{
  "prompt": "The sea is",
  "options": {"max_tokens": 8, "temperature": 0}
}' "$address" twinserve.v1.InferenceService/Generate

grpcurl -plaintext -max-time 60 -d '{
  "messages": [{"role": "user", "content": "Is the sea salty?"}],
  "options": {"structured_outputs": {"choice": ["yes", "no"]}}
}' "$address" twinserve.v1.InferenceService/Chat
