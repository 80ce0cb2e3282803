"""The prefill tier: computes prompts in chunks and hands their cache to decode.

A request reaches the `servicer` twice: as the gateway's Run, with its tokens, and as decode's
Fetch. Once both are there, the `scheduler` leases pages for the whole prompt and cuts it into
chunks. The `runner` computes each step's chunks as one packed batch, and the `tier` passes every
chunk to the transport as soon as it is queued. The last chunk releases the lease and ends the Run.
"""
