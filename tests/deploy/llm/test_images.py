"""Images through `LLM`, as vLLM's users give them."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from prefixserve import LLM, SamplingParams
from support.images import encoded, noise
from support.vision_families import vision_family

A, B = noise(1, (50, 23)), noise(2, (17, 40))
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0)


@pytest.fixture(scope="module")
def family():
    return vision_family("qwen3_vl")


@pytest.fixture(scope="module")
def llm(family, tmp_path_factory):
    model = family.save(tmp_path_factory.mktemp("qwen3_vl"))
    with LLM(model, threads=1, kv_cache_gb=0.01, max_step_tokens=64) as llm:
        yield llm


def assert_sees(family, result, *items):
    inputs, [answer] = family.inputs(*items), result.outputs
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    expected = sum(family.logprobs(inputs, list(answer.token_ids)))
    assert answer.cumulative_logprob == pytest.approx(expected, abs=1e-3)


def test_generate_takes_images_for_a_text_or_token_ids(llm, family):
    text = family.text(A, "or", B)
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": [A, np.asarray(B)]}},
        {
            "prompt_token_ids": family.tokenizer.encode(text),
            "multi_modal_data": {"image": [encoded(A), B]},
        },
    ]
    for result in llm.generate(prompts, GREEDY, use_tqdm=False):
        assert_sees(family, result, A, "or", B)


def test_a_pil_image_is_turned_as_its_exif_says(llm, family):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = Image.open(BytesIO(encoded(A, exif=exif)))
    content = [{"type": "image_pil", "image_pil": sideways}, {"type": "text", "text": "What?"}]
    [result] = llm.chat([{"role": "user", "content": content}], GREEDY, use_tqdm=False)
    assert_sees(family, result, A.transpose(Image.Transpose.ROTATE_270), "What?")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"image": [A, B]}, r"2 images, but the prompt has 1 places.*<\|image_pad\|>"),
        ({"video": np.zeros((2, 8, 8, 3))}, "has 'video', but this server takes only text and"),
        ({"image": 3}, r"multi_modal_data.image\[0\] is a int"),
    ],
)
def test_bad_multi_modal_data_is_named(llm, family, data, message):
    with pytest.raises(ValueError, match=message):
        llm.generate({"prompt": family.text(A), "multi_modal_data": data}, use_tqdm=False)


@pytest.mark.parametrize("kind", ["video_url", "input_audio", "audio_url"])
def test_video_and_audio_parts_are_refused(llm, kind):
    with pytest.raises(ValueError, match="reads only text and images"):
        llm.chat([{"role": "user", "content": [{"type": kind, kind: {"url": "data:,"}}]}])
