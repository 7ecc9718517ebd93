"""The disk tier. docs/tiers.md describes its stored format.

`tier.py` runs on the engine's thread. `store.py` hands its work to other threads, which use
`folder.py`: an SQLite index (`index.py`) and one file for each page (`files.py`).
"""
