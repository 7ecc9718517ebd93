import shutil

import pytest

from prefixserve import LLM
from support.checkpoints import tiny_tokenizer
from support.local import local_server


def test_an_llm_has_the_version_that_a_server_lists_and_gives_no_other_tokenizer(
    tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with local_server(tiny_model) as server:
        [listed] = server.client.models.list()
    with LLM(folder, kv_cache_gb=0.01) as llm:
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(["novel"])
        tokenizer.save_pretrained(folder)
        assert llm.model_version == listed.version
        with pytest.raises(ValueError, match="has changed since this LLM loaded it"):
            llm.get_tokenizer()
