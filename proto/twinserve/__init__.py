"""Generated gRPC stubs. They need only grpcio and protobuf."""
