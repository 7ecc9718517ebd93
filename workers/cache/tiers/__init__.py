"""KV beyond the device: in host memory, on disk and at other workers. No tensors live here.

`tier.py` is the interface that `host.py`, `disk/` and `peer.py` implement. `tiers.py` is what the
engine calls. `loader.py` decides what to load, and `transfer.py` carries out one load.
"""
