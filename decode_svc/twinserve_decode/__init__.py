"""The decode tier: produces every output token, in continuous batches.

The `servicer` takes a request from a gateway's stream. The `scheduler` leases a slot and pages for
it and has the transport fetch its cache from prefill. From then on it is a row in every step: the
`runner` feeds its last token through a captured graph and samples the next, and the `tier` sends
each gateway one message with the step's outputs. Short of pages, the scheduler hands its newest
request back, and the gateway resumes that as a longer prompt.
"""
