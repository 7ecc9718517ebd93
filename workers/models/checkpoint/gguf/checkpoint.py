from .. import GgufCheckpoint  # noqa: F401
