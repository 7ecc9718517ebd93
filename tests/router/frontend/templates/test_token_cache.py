import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from prefixserve.router.frontend.templates.token_cache import TokenCache
from support.checkpoints import tiny_tokenizer

PARTS = ["the ", " ", "\n", "é", "at", "<", ">", "<s>", "<l>", "<r>", "<a>", "<a><b>", "<b>", "b>c"]
PARTS += ["<|im_start|>", "<|im_end|>", "<|im_", "c"]


def sentencepiece(scheme):
    pieces = ["<unk>", *"▁theaé<>\nbcslr", "▁t", "he"]
    merges = [("▁", "t"), ("h", "e")]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, unk_token="<unk>"))
    if scheme == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return backend


class Counting:
    def __init__(self, backend):
        self.get_added_tokens_decoder = backend.get_added_tokens_decoder
        self._backend, self.characters = backend, 0

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self._backend.encode_batch_fast(texts, **options)


@pytest.mark.parametrize("kind", ["bytes", "first", "always", "legacy"])
def test_a_growing_text_always_gets_the_tokenizers_own_ids(kind):
    backend = tiny_tokenizer().backend_tokenizer if kind == "bytes" else sentencepiece(kind)
    stripping = [AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)]
    backend.add_special_tokens(["<s>", "<a>", "<a><b>", "<b>", "b>c", *stripping])
    cache, rng = TokenCache(backend, budget_bytes=40_000), random.Random(0)
    for _ in range(4):
        text = ""
        for _ in range(4):
            text += "".join(rng.choices(PARTS, k=1200))
            assert cache.encode(text, "") == backend.encode(text, add_special_tokens=False).ids


def test_only_a_salts_new_turns_are_tokenized_and_old_ones_are_forgotten():
    backend = Counting(tiny_tokenizer().backend_tokenizer)
    cache = TokenCache(backend, budget_bytes=100_000)
    turns = [f"<|im_start|>{number} {'the cat ' * 300}" for number in range(4)]

    def work(count, salt):
        backend.characters = 0
        cache.encode("".join(turns[:count]), salt)
        return backend.characters // len(turns[0])

    assert [work(3, "ann"), work(4, "ann"), work(4, "bob"), work(4, "ann")] == [3, 1, 4, 0]
    for salt in "abcdefgh":
        work(4, salt)
    assert work(4, "ann") == 4


def test_a_flood_of_new_salts_keeps_to_its_part_and_spares_the_conversations():
    backend = Counting(tiny_tokenizer().backend_tokenizer)
    cache, text = TokenCache(backend, unproven_bytes=50_000), "<|im_start|>" + "the cat " * 600
    for salt in ["ann", "ann", *"abcdefghijkl"]:
        cache.encode(text, salt)
    backend.characters = 0
    cache.encode(text, "ann")
    assert backend.characters == 0
    cache.encode(text, "a")
    assert backend.characters == len(text)
