"""Calls a Twinserve server over gRPC: python examples/grpc_client.py [HOST:PORT]"""

import sys

import grpc

from twinserve.v1 import inference_pb2 as pb
from twinserve.v1.inference_pb2_grpc import InferenceServiceStub

DEADLINE_S = 60


def main(address: str) -> None:
    with grpc.insecure_channel(address) as channel:
        stub = InferenceServiceStub(channel)
        print("Model:", stub.GetModel(pb.GetModelRequest(), timeout=DEADLINE_S).name)
        messages = [pb.ChatMessage(role="user", content="Is the sea salty?")]

        request = pb.ChatRequest(messages=messages, options=pb.GenerationOptions(max_tokens=32))
        for response in stub.Chat(request, timeout=DEADLINE_S):
            print(response.text, end="", flush=True)

        request.options.structured_outputs.choice.extend(["yes", "no"])
        print("\nIn a word:", "".join(r.text for r in stub.Chat(request, timeout=DEADLINE_S)))

        options = pb.GenerationOptions(max_tokens=0, top_logprobs=0)
        scoring = pb.GenerateRequest(prompt="The sea is salty.", echo=True, options=options)
        responses = stub.Generate(scoring, timeout=DEADLINE_S)
        logprobs = [each.logprob for response in responses for each in response.logprobs][1:]
        print(f"Scored {len(logprobs)} tokens: {sum(logprobs):.2f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:50051")
