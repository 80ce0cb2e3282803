version: v2
lint:
  use: [STANDARD, COMMENTS]
  # Only Twinserve's own tiers speak it, and its names follow theirs.
  ignore: [twinserve/v1/worker.proto]
