"""A job is resumed only by the model that began it."""

import json
import shutil
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from prefixserve.configs.settings import ModelSettings
from prefixserve.deploy.batch.job import run_job
from prefixserve.deploy.batch.sources import ModelChanged
from prefixserve.deploy.cli import app
from prefixserve.router.frontend.fingerprint import HEADER, generation_settings_digest
from support.adapters import save_adapter
from support.checkpoints import save_tiny_model
from support.encoders import save_tiny_encoder

RELEASED = Path(__file__).parents[1] / "released"  # 7546293 wrote the output, serving `tiny`


class Job:
    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.source.touch()

    def add(self, url="/v1/completions", **body):
        lines = self.source.read_text()
        body = {"prompt": "Hello", "max_tokens": 2} | body if "completions" in url else body
        line = {"custom_id": str(lines.count("\n")), "url": url, "body": body}
        self.source.write_text(f"{lines}{json.dumps(line)}\n")

    def rows(self):
        return [json.loads(line) for line in self.target.read_text().splitlines()]

    def run(self, *words):
        files = ["-i", self.source, "-o", self.target]
        command = ["run-batch", *files, *words, "kv_cache_gb=0.01"]
        return CliRunner().invoke(app, [*map(str, command)], catch_exceptions=False)

    def finishes(self, *words):
        result = self.run(*words)
        assert result.exit_code == 0, result.stderr
        assert len(self.rows()) == self.source.read_text().count("\n")

    def refusal(self, *words):
        before, result = self.target.read_bytes(), self.run(*words)
        assert result.exit_code == 1 and self.target.read_bytes() == before
        assert "delete the output or name another" in result.stderr
        return result.stderr

    def run_against(self, answer):
        def connect(_):
            return httpx.AsyncClient(transport=httpx.MockTransport(answer), base_url="http://a")

        run_job(self.source, self.target, connect, concurrency=1)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_other_weights_or_settings_are_refused_and_a_moved_model_is_not(job, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    job.add()
    job.finishes(folder)
    save_tiny_model(folder, seed=1)
    assert "differs in its version" in job.refusal(folder)  # though no line is left
    job.add()
    assert "differs in its version" in job.refusal(folder)
    assert "differs in its settings" in job.refusal(tiny_model, "quantization=q8_0")
    job.finishes(tiny_model, "block_size=32", "speculation.drafter=none")


def test_a_retrained_or_missing_adapter_is_refused(job, tiny_model, tmp_path):
    words = tiny_model, "--lora-modules", f"poet={tmp_path / 'poet'}"
    save_adapter(tmp_path / "poet", tiny_model)
    job.add(model="poet")
    job.finishes(*words)
    job.add(model="poet")
    save_adapter(tmp_path / "poet", tiny_model, seed=1)
    assert "differs in its adapter" in job.refusal(*words)
    assert "answers from 'poet', but a line that it answered now fails" in job.refusal(tiny_model)


def test_another_encoder_is_refused(job, tmp_path):
    encoder = save_tiny_encoder(tmp_path / "encoder")
    job.add("/v1/embeddings", input="Hello")
    job.finishes(encoder)
    job.add("/v1/embeddings", input="Again")
    assert "differs in its settings" in job.refusal(encoder, "dtype=bfloat16")
    config = Path(encoder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"layer_norm_eps": 0.1}))
    assert "differs in its version" in job.refusal(encoder)


def test_an_output_of_the_last_release_resumes_only_under_its_models_name(job, tiny_model):
    shutil.copy(RELEASED / "batch_input.jsonl", job.source)
    shutil.copy(RELEASED / "batch_output.jsonl", job.target)
    earlier = job.rows()
    job.add()
    message = job.refusal(tiny_model, "--served-model-name", "other")
    assert "answers from 'tiny', but the model that answers now is 'other'" in message
    job.finishes(tiny_model, "--served-model-name", "tiny")
    assert job.rows()[:-1] == earlier and not job.rows()[-1]["error"]


def test_a_server_that_is_redeployed_during_a_job_stops_it(job):
    for _ in range(3):
        job.add()
    fingerprints = iter(["old.same", "old.same", "new.same"])
    with pytest.raises(ModelChanged, match="differs in its version"):
        job.run_against(
            lambda _: httpx.Response(200, json={}, headers={HEADER: next(fingerprints)})
        )
    assert len(job.rows()) == 2


def serving(name):
    def answer(request):
        if json.loads(request.content)["model"] == name:
            return httpx.Response(200, json={"model": name})
        return httpx.Response(404, json={"error": {"message": "No such model."}})

    return answer


def test_a_model_that_is_gone_stops_the_job_only_if_it_has_lines_left(job):
    for name in "ab":
        job.add(model=name)
        job.run_against(serving(name))
    job.add(model="a")
    with pytest.raises(ModelChanged, match="No such model"):
        job.run_against(serving("b"))
    assert [row["error"] for row in job.rows()] == [None, None]


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_that_must_not_be_retried_is_sent_once(job, status):
    job.add()
    error = {"error": {"type": "server_error", "message": "It crashes workers."}}
    replies = [httpx.Response(status, json=error, headers={"x-should-retry": "false"})]
    job.run_against(lambda _: replies.pop())
    assert [row["error"]["message"] for row in job.rows()] == ["It crashes workers."]


def test_a_row_names_the_keywords_that_were_not_enforced(job, tiny_model):
    schema = {"name": "list", "schema": {"type": "array", "uniqueItems": True}}
    job.add(response_format={"type": "json_schema", "json_schema": schema})
    job.finishes(tiny_model)
    assert job.rows()[0]["response"]["headers"]["x-unenforced-keywords"] == "uniqueItems"


@pytest.mark.parametrize(
    ("settings", "changes_answers"),
    [
        ({"kv_cache_dtype": "int8"}, True),
        ({"cpu_products": "bfloat16"}, True),
        ({"model_impl": "transformers"}, True),
        ({"images": {"max_tokens": 64}}, True),
        ({"images": {"max_count": 1}}, True),
        ({"images": {"allowed_hosts": ["localhost"]}}, True),
        ({"images": {"feature_cache_mb": 1}}, False),
        ({"requests": {"logprobs_mode": "processed_logprobs"}}, True),
        ({"speculation": {"strategy": "nucleus"}}, True),
        ({"requests": {"defaults": {"temperature": 0.5}}}, True),
        ({"requests": {"chat_template": "file.jinja"}}, True),
        ({"requests": {"bounds": {"max_tokens": 9}}}, True),
        ({"requests": {"bounds": {"n": 9}, "prefix_caching": False}}, False),
        ({"workers": 3, "threads": 1, "tensor_parallel_size": 2, "dtype": "auto"}, False),
    ],
)
def test_only_settings_that_change_answers_change_the_fingerprint(settings, changes_answers):
    digest = generation_settings_digest(ModelSettings(model="m", **settings), "{{ messages }}")
    # What stored outputs hold for default settings: SHA-256 of `[{}, {}, {}, null, null]`.
    assert (digest != "679f62ecdc54c727") == changes_answers
