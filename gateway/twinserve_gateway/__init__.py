"""The gateway: REST and gRPC in front, text in and out, and workers behind. It needs no torch.

One request, from end to end:

1. A front (`rest`, `grpc_front`) turns it into a `request.CompletionRequest` or `ChatRequest`,
   which checks each field alone.
2. `core` renders the chat template, tokenises, and checks the result against the model's limits.
   Every refusal has been raised by now, so the front may start its reply.
3. `relay` asks `workers` for a pair, which `routing` chooses. An `attempt` calls `Prefill.Run` and,
   at the same time, adds the request to the decode worker's `decode_stream`. If it is preempted or
   a worker is lost, the relay starts another from the prompt and the tokens so far.
4. `generation` passes each token through `detokenizer` and `stop_strings`, and yields deltas for
   the front to write. Tokens that queued up behind a slow client leave as one delta.

Closing a generation's iterator cancels the request on both workers. That is the only release
path, whether the cause is the last token, a stop string, an error or a client that left.
"""
