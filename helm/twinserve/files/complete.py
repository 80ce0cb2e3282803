"""`helm test`: asks the gateway at URL for four tokens from MODEL, which takes both tiers."""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen

url, model = sys.argv[1:]
body = {"model": model, "prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True, "logprobs": 0}
key = os.environ["TWINSERVE_API_KEY"].split()[0]
headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
try:
    with urlopen(Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)) as response:
        reply = json.load(response)
except HTTPError as error:
    sys.exit(f"{error.code}: {error.read().decode()}")
print(json.dumps(reply))
if reply["usage"]["completion_tokens"] != body["max_tokens"]:
    sys.exit("the completion is short")
