"""The GPU back end, in Triton."""

import os

# Keeps multiplies and adds fused, which Triton 3.10 stops doing by default and 3.9 warns about.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
