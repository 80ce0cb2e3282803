"""`python -m twinserve_cli.probe PORT SERVICE`: a worker's health check, under mutual TLS.

It runs in the worker's pod, and takes the certificates from the same TWINSERVE_* variables.
"""

import asyncio
import os
import sys

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from twinserve_common.rpc import join_address, open_channel
from twinserve_common.security import ClusterCredentials
from twinserve_common.settings import ClusterSecurity

_TIMEOUT_S = 3.0


async def check(port: str, service: str) -> str | None:
    """What is wrong, if anything."""
    security = ClusterSecurity(
        cluster_tls_cert=os.environ["TWINSERVE_CLUSTER_TLS_CERT"],
        cluster_tls_key=os.environ["TWINSERVE_CLUSTER_TLS_KEY"],
        cluster_tls_ca=os.environ["TWINSERVE_CLUSTER_TLS_CA"],
    )
    address = join_address(os.environ["POD_IP"], int(port))
    async with open_channel(address, ClusterCredentials(security)) as channel:
        try:
            request = HealthCheckRequest(service=service)
            reply = await HealthStub(channel).Check(request, timeout=_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            return error.details()
    return None if reply.status == HealthCheckResponse.SERVING else "not serving"


if __name__ == "__main__":
    sys.exit(asyncio.run(check(*sys.argv[1:])))
