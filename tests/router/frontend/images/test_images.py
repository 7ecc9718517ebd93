import base64
import struct
import zlib
from io import BytesIO

import numpy as np
import openai
import pytest
from PIL import Image, ImageFile, ImageOps

from support.api_server import ApiServer, generating_model
from support.checkpoints import edited
from support.engines import ON_GPU
from support.images import REAL_VISION_MODEL, Oracle, encoded, image_part, noise, shapes, turn
from support.local import local_server
from support.scripted import Scripted

A, B = noise(1), noise(2, (20, 70))


@pytest.fixture(scope="module")
def oracle(tiny_vision_model):
    return Oracle(tiny_vision_model)


@pytest.fixture(scope="module")
def server(tiny_vision_model):
    with local_server(tiny_vision_model, max_step_tokens=64) as server:
        yield server


@pytest.fixture(scope="module")
def limited(tiny_vision_model):
    """A router without workers, with low limits."""
    limits = {"max_count": 2, "max_bytes": 20_000, "max_pixels": 100_000}
    generator = Scripted()
    generator.vocabulary = 400
    with ApiServer(generating_model(tiny_vision_model, generator, images=limits)) as server:
        server.generator = generator
        yield server


def chat(server, *messages, max_tokens=5, **extra):
    return server.client.chat.completions.create(
        model="tiny",
        messages=messages,
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        extra_body={"return_token_ids": True} | extra,
    )


def assert_matches(reply, oracle, messages, images, tolerance=3e-4, **options):
    inputs, [choice] = oracle.inputs(messages, images, **options), reply.choices
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    tokens, logprobs = oracle.greedy(inputs, len(choice.token_ids))
    assert choice.token_ids == tokens
    assert [t.logprob for t in choice.logprobs.content] == pytest.approx(logprobs, abs=tolerance)


def exif(orientation):
    data = Image.Exif()
    data[0x0112] = orientation
    return data


def png_claiming(width, height):
    data = encoded(A)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_a_conversation_with_several_images_matches_transformers(server, oracle):
    messages = [turn(A, B, "Compare.\n"), turn("Alike.", role="assistant"), turn("And\n", A)]
    reply = chat(server, *messages)
    assert_matches(reply, oracle, messages, [A, B, A])
    counted = server.http.post("/tokenize", json={"messages": messages}).json()
    assert counted["tokens"] == reply.prompt_token_ids


def test_a_follow_up_finds_the_whole_image_cached(server, oracle):
    messages = [turn(noise(3), "What is in this picture?")]
    first = chat(server, *messages)
    messages += [turn("Noise.", role="assistant"), turn("Why?")]
    second = chat(server, *messages)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16
    assert_matches(second, oracle, messages, [noise(3)])


FILES = {
    "jpeg": encoded(A, "JPEG"),
    "progressive grey jpeg": encoded(noise(channels=1), "JPEG", progressive=True),
    "cmyk jpeg": encoded(A.convert("CMYK"), "JPEG"),
    "phone's jpeg with a second picture": encoded(A, "MPO", save_all=True, append_images=[B]),
    "webp": encoded(A, "WEBP"),
    "transparent webp": encoded(noise(channels=4), "WEBP", lossless=True),
    "animated webp": encoded(A, "WEBP", save_all=True, append_images=[noise(5)]),
    "transparent png": encoded(noise(channels=4)),
    "transparent grey png": encoded(noise(channels=2)),
    "palette png with a transparent colour": encoded(A.quantize(4), transparency=1),
    "one-bit png": encoded(A.convert("1")),
    "animated gif": encoded(A, "GIF", save_all=True, append_images=[noise(5)]),
    "transparent gif": encoded(A.quantize(4), "GIF", transparency=1),
    "bmp": encoded(A, "BMP"),
    "tiff of two pages": encoded(noise(), "TIFF", save_all=True, append_images=[noise(5)]),
    "turned lzw tiff": encoded(B.copy(), "TIFF", compression="tiff_lzw", exif=exif(6)),
    "cmyk tiff": encoded(A.convert("CMYK"), "TIFF", compression="tiff_adobe_deflate"),
    "turned png": encoded(B, exif=exif(6)),
    "turned webp": encoded(B, "WEBP", exif=exif(8)),
    **{f"jpeg in orientation {n}": encoded(B, "JPEG", exif=exif(n)) for n in range(2, 10)},
    **{f"{w}x{h}": encoded(noise(size=(w, h))) for w, h in [(1, 1), (3, 3), (900, 1), (3, 900)]},
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_is_seen_as_transformers_sees_it(server, oracle, name):
    messages, upright = (
        [turn(FILES[name], "?")],
        ImageOps.exif_transpose(Image.open(BytesIO(FILES[name]))),
    )
    assert_matches(chat(server, *messages, max_tokens=1), oracle, messages, [upright])


def test_sixteen_bits_of_grey_are_scaled_and_damaged_exif_is_passed_over(server, oracle):
    grey = noise(channels=1)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    big_endian = Image.fromarray(np.asarray(deep).astype(">u2"))
    files = [encoded(deep), encoded(big_endian, "TIFF"), encoded(B, exif=b"Exif\0\0nonsense")]
    messages = [turn(*files, "?")]
    assert_matches(chat(server, *messages), oracle, messages, [grey, grey, B])


def test_low_detail_is_one_tile(server, oracle):
    messages = [turn(A, "?", detail="low")]
    assert_matches(chat(server, *messages), oracle, messages, [A], do_image_splitting=False)


def test_image_tokens_typed_in_text_stay_text(server, oracle):
    typed, tokenizer = "<fake_token_around_image><image><image>", oracle.processor.tokenizer
    plain, mixed = (
        chat(server, turn("a" + text, A, text + "b")).prompt_token_ids for text in ("", typed)
    )
    added = tokenizer.added_tokens_decoder
    assert [id for id in mixed if id in added] == [id for id in plain if id in added]
    assert tokenizer.decode(mixed).count(typed) == 2


def test_truncation_drops_an_image_that_it_would_cut(server, oracle):
    messages = [turn(A, "and", B, "?")]
    whole = oracle.inputs(messages, [A, B])["input_ids"][0].tolist()
    reply = chat(server, *messages, truncate_prompt_tokens=len(whole) - 40)
    kept = reply.prompt_token_ids
    assert kept == whole[-len(kept) :] and kept.count(oracle.processor.image_token_id) == 3 * 16
    inputs = oracle.inputs([turn(B)], [B])
    inputs["input_ids"] = inputs["input_ids"].new_tensor([kept])
    del inputs["attention_mask"]
    assert reply.choices[0].token_ids == oracle.greedy(inputs, 5)[0]


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_a_corrupt_image_gets_a_400_even_when_streamed(server, format):
    with pytest.raises(openai.BadRequestError, match="Image 1 cannot be decoded"):
        chat(server, turn(encoded(A, format)[:-600], "?"), stream=True)
    assert chat(server, turn(A, "?")).usage.completion_tokens == 5


def test_the_router_decodes_no_pixel(limited, monkeypatch):
    files = [FILES[name] for name in ("transparent png", "turned webp", "jpeg in orientation 6")]
    monkeypatch.setattr(Image.core, "new", None)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    for data in files:
        limited.client.chat.completions.create(model="tiny", messages=[turn(data, "?")])
        assert limited.generator.last.media[0].data == data


def test_base64_may_be_wrapped_unpadded_or_url_safe(limited):
    data = encoded(A) + b"\0" * (1 - len(encoded(A)) % 3 + 3)
    for text in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        part = {"type": "image_url", "image_url": f"DATA:;base64,{text.decode()}"}
        limited.client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": [part]}]
        )
        assert limited.generator.last.media[0].data == data


BAD = {
    "3 images, but this server allows at most 2": [A, A, A],
    "bytes, but this server allows at most 20000": [noise(size=(100, 100))],
    "100400 pixels, but this server allows at most 100000": [png_claiming(400, 251)],
    "far more than the 100000 pixels": [png_claiming(60_000, 60_000)],
    "70000 pixels along one edge": [png_claiming(70_000, 1)],
    r"content\[1\].image_url is not a PNG, JPEG, WebP, GIF": [A, encoded(A, "PPM")],
    "its pixels are floats": [encoded(A.convert("F"), "TIFF")],
    "header is damaged": [encoded(A)[:20]],
    "is not a PNG": [b""],
    "not valid base64": ["data:image/png;base64,é*"],
    "should be data:image/TYPE;base64,DATA": ["data:image/png,abc"],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_image_is_refused_before_any_worker_sees_it(limited, message):
    limited.generator.reset()
    with pytest.raises(openai.BadRequestError, match=message):
        chat(limited, {"role": "user", "content": [image_part(each) for each in BAD[message]]})
    assert not limited.generator.requests


def test_a_model_of_text_refuses_images(api):
    with pytest.raises(openai.BadRequestError, match="this model takes only text"):
        chat(api, turn(A, "?"))


def test_a_checkpoint_whose_vision_tower_is_not_served_says_so(tiny_model, tmp_path):
    folder = edited(tiny_model, tmp_path, vision_config={"hidden_size": 16})
    with (
        ApiServer(generating_model(folder, Scripted())) as server,
        pytest.raises(openai.BadRequestError, match="the vision tower of llama is not supported"),
    ):
        chat(server, turn(A, "?"))


@pytest.mark.skipif(ON_GPU, reason="the oracle computes in float32")
def test_smolvlm_answers_as_in_transformers():
    picture, settings = shapes(), {"max_step_tokens": 48, "max_context_tokens": 256}
    messages = [turn(picture, "What shapes and colours are these?", detail="low")]
    with local_server(REAL_VISION_MODEL, cpu_products="float32", **settings) as server:
        reply = chat(server, *messages, max_tokens=12)
    assert "red" in reply.choices[0].message.content.lower()
    oracle = Oracle(REAL_VISION_MODEL)
    assert_matches(reply, oracle, messages, [picture], tolerance=0.02, do_image_splitting=False)
