"""Builds the tokenizer that an adapter with new tokens brings, for routers and workers alike."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple, Self

from ...common.adapter_files import AdapterError, AdapterFiles, refusing_request
from ...common.protocol.requests import Adapter
from .files import ModelError
from .tokenizer import load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

CACHED_TOKENIZERS = 16  # how many adapters' tokenizers a router or a worker keeps for each model


class AdapterTokenizer(NamedTuple):
    """An adapter's own tokenizer, and how many token ids its weights cover."""

    pretrained: "PreTrainedTokenizerFast"
    num_tokens: int  # The adapter also has all of its base model's ids, if those are more.

    @classmethod
    def load(cls, adapter: Adapter) -> Self:
        """Read the tokenizer of a request's adapter, or raise `InvalidRequest`."""
        with refusing_request(adapter):
            return cls.of(AdapterFiles.read_unchanged(Path(adapter.path), adapter.digest))

    @classmethod
    def of(cls, files: AdapterFiles) -> Self:
        """Build the tokenizer from the bytes that the digest covers, or raise `AdapterError`."""
        with TemporaryDirectory() as folder:  # transformers reads only from files
            for name, content in files.tokenizer.items():
                Path(folder, name).write_bytes(content)
            try:
                return cls(load_tokenizer("", Path(folder)), files.num_tokens())
            except ModelError as error:
                raise AdapterError(str(error).removeprefix("model '' ")) from None

    def end_token_ids(self, of_base: tuple[int, ...]) -> tuple[int, ...]:
        """Return the ids that end an answer: this tokenizer's, and then the base model's."""
        ids = dict.fromkeys((self.pretrained.eos_token_id, *of_base))
        return tuple(token for token in ids if token is not None)


def check_tokenizer(files: AdapterFiles) -> None:
    """Raise `AdapterError` if the adapter has a tokenizer of its own that cannot be built."""
    if files.tokenizer:
        AdapterTokenizer.of(files)
