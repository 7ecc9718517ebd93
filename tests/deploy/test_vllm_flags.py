import os
import re
import shlex

import pytest
import yaml
from typer.testing import CliRunner

from prefixserve.configs.access import API_KEYS_VARIABLE
from prefixserve.configs.keys import ConfigError, all_keys
from prefixserve.configs.settings import ModelSettings, Settings
from prefixserve.configs.vllm.options import OPTIONS, IgnoredOption
from prefixserve.deploy.cli import app
from prefixserve.deploy.cli.flags import FLAGS, flag_of
from prefixserve.deploy.cli.serve import read_arguments
from prefixserve.deploy.cli.startup.preparation import configure
from support import vllm_manual
from support.cluster import ENCODER


@pytest.fixture
def configured(tiny_model, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "")
    return lambda line, file=None: configure(
        read_arguments(file, shlex.split(line.replace("TINY", tiny_model)))
    )


def test_a_usual_command_line_sets_our_keys(configured, tiny_model):
    _, settings = configured(
        "--model TINY --served-model-name a b c --max-model-len 1K --max_num_seqs=8 -dp 3 "
        "--max-num-batched-tokens 2k --gpu-memory-utilization 0.8 --dtype half -q Q8_0 "
        "--kv-cache-dtype fp8 --api-key one two== --chat-template '{{ messages }}' --enable-lora "
        """--lora-modules x=/x '{"name": "y", "path": "/y"}' --tool-call-parser qwen3_xml """
        "--no-enable-prefix-caching --enforce-eager --revision v2 "
        """--hf-overrides '{"rope_theta": 5, "sliding_window": null}'"""
    )
    [model] = settings.models
    assert (model.model, model.name, model.aliases) == (tiny_model, "a", ("b", "c"))
    assert (model.max_context_tokens, model.max_running_sequences) == (1024, 8)
    assert (model.workers, model.max_step_tokens, model.gpu_memory_utilization) == (3, 2000, 0.8)
    assert (model.dtype, model.quantization, model.kv_cache_dtype) == ("float16", "q8_0", "int8")
    assert (model.lora.adapters, model.lora.folder) == ({"x": "/x", "y": "/y"}, None)
    assert model.requests.chat_template == "{{ messages }}"
    assert model.requests.tool_format == "qwen3_coder"
    assert not model.requests.prefix_caching and not model.graphs.enabled
    assert (model.revision, model.hf_overrides) == ("v2", {"rope_theta": 5, "sliding_window": None})
    assert os.environ[API_KEYS_VARIABLE].split() == ["one", "two=="]


def test_flags_and_settings_mix_in_any_order(configured):
    config, settings = configured(
        "--enforce-eager TINY --served-model-name a kv_cache_gb=1 --max-model-len auto "
        "--speculative-config.method ngram --speculative-config.num_speculative_tokens 3 "
        """--override-generation-config '{"temperature": 0.5}' --generation-config vllm """
        "--ssl-certfile ~/cert.pem port=9"
    )
    [model] = settings.models
    assert (model.aliases, model.kv_cache_gb, model.max_context_tokens) == ((), 1, None)
    assert (model.speculation.drafter, model.speculation.max_drafts) == ("ngram", 3)
    assert (model.requests.defaults.temperature, model.requests.defaults.top_p) == (0.5, 1)
    assert config["http_options"]["ssl_certfile"] == os.path.expanduser("~/cert.pem")
    assert config["http_options"]["port"] == 9


def test_the_image_processors_flag_sets_its_key(configured):
    _, settings = configured("TINY --mm-processor-kwargs.max_pixels 9")
    assert settings.models[0].images.processor.max_pixels == 9


def test_a_needless_flag_gets_one_line(configured, capsys):
    configured("TINY --enable-auto-tool-choice --reasoning-parser qwen3 -O3 --trust-remote-code")
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 4 and all(" has no effect: " in line for line in lines)


def test_the_rest_are_refused_together_with_what_to_do():
    line = (
        "m --cpu-offload-gb 2 --hf-token t --max-model-length 9 --kv-cache-gb 1 --ubatch-size a b"
    )
    line += " --max-model-len lots --hf-overrides [1] --tool-call-parser xlam --revision"
    result = CliRunner().invoke(app, ["serve", *line.split()])
    assert result.exit_code == 1
    refusals = dict(each.strip().split(": ", 1) for each in result.stderr.splitlines()[1:])
    expected = {
        "--cpu-offload-gb": "--tensor-parallel-size",
        "--hf-token": "$HF_TOKEN",
        "--max-model-length": "did you mean --max-model-len?",
        "--kv-cache-gb": "kv_cache_gb=VALUE",
        "--ubatch-size": "leave it out",
        "--max-model-len": "not a number",
        "--hf-overrides": "not a JSON object",
        "--tool-call-parser": "hermes",
        "--revision": "needs a value",
    }
    assert refusals.keys() == expected.keys()
    assert all(text in refusals[flag] for flag, text in expected.items())


def test_a_config_file_of_vllms_is_read_under_the_command_line(configured, tiny_model, tmp_path):
    content = {
        "model": tiny_model,
        "port": 6379,
        "max-num-seqs": 4,
        "max-model-len": 100,
        "served-model-name": ["a", "b"],
        "enable-prefix-caching": False,
        "speculative-config": {"method": "ngram"},
    }
    (file := tmp_path / "vllm.yaml").write_text(yaml.safe_dump(content))
    config, settings = configured("--max-num-seqs 5", file)
    [model] = settings.models
    assert (model.max_running_sequences, model.max_context_tokens) == (5, 100)
    assert (model.aliases, model.requests.prefix_caching) == (("b",), False)
    assert (config["http_options"]["port"], model.speculation.drafter) == (6379, "ngram")


def test_an_encoder_is_served_as_one(configured):
    _, settings = configured(f"{ENCODER} --runner pooling --served-model-name e f --enforce-eager")
    assert not settings.models
    assert [(each.name, each.aliases) for each in settings.encoders] == [("e", ("f",))]


@pytest.mark.parametrize("model", [ENCODER, "cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_an_encoder_or_reranker_alone_is_served_under_its_own_name(configured, model):
    _, settings = configured(f"{model} encoders.truncate=true")
    [encoder] = settings.served
    assert (encoder.name, encoder.workers, encoder.on_demand) == (model, 1, False)
    assert encoder.truncate


def test_an_encoder_that_the_config_lists_too_keeps_its_settings(configured, tmp_path):
    content = {"encoders": [{"model": "other"}, {"model": ENCODER, "max_length": 64}]}
    (file := tmp_path / "ours.yaml").write_text(yaml.safe_dump(content))
    served = configured(ENCODER, file)[1].served
    assert [(each.name, each.max_length) for each in served] == [(ENCODER, 64), ("other", 512)]


def test_any_model_may_take_the_built_in_encoders_name(configured, tiny_model):
    [model] = configured(f"TINY --served-model-name {ENCODER}")[1].served
    assert model.model == tiny_model


@pytest.mark.parametrize(
    ("words", "directory", "variable", "folder", "said"),
    [
        ("--enable-lora", "HERE", "", "HERE", "can be loaded from inside HERE"),
        ("--enable-lora", "/", "", None, "give lora.folder=FOLDER"),
        ("--enable-lora --lora-modules a=/a", "HERE", "", None, "give lora.folder=FOLDER"),
        ("--enable-lora --lora-modules a=/a", "HERE", "True", "HERE", "inside HERE"),
        ("--enable-lora lora.folder=/srv", "HERE", "", "/srv", ""),
        ("--no-enable-lora", "HERE", "1", None, ""),
    ],
)
def test_enable_lora_allows_loading_from_one_folder_or_says_how_to(
    configured, monkeypatch, capsys, tmp_path, words, directory, variable, folder, said
):
    def placed(text):
        return text and text.replace("HERE", str(tmp_path))

    monkeypatch.chdir(placed(directory))
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", variable)
    assert configured(f"TINY {words}")[1].models[0].lora.folder == placed(folder)
    message = capsys.readouterr().err
    assert placed(said) in message and bool(message) == bool(said)


def test_two_models_are_an_error(configured):
    with pytest.raises(ConfigError, match="give one"):
        configured("TINY --model other")


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_sets_keys_that_exist(name):
    samples = {"text": "auto", "size": 1, "json": {}, "texts": ["a=b"], "switch": True}
    try:
        keys = OPTIONS[name].keys(samples[OPTIONS[name].takes])
    except (IgnoredOption, ConfigError) as reason:
        assert str(reason)
    else:
        known = {*all_keys(Settings), *all_keys(ModelSettings)}
        assert all(key in known or key.startswith("http_options.") for key in keys)


def test_the_version_is_printed():
    from importlib.metadata import version

    assert CliRunner().invoke(app, ["--version"]).stdout.strip() == version("prefixserve")


def test_flags_that_only_tune_vllm_change_no_setting(configured, capsys):
    tuning = (
        "-ep -O3 --moe-backend marlin --block-size 1 --load-format fastsafetensors "
        """--speculative-config '{"method": "medusa", "num_speculative_tokens": 1}' """
        "-cc.pass_config.fuse=True --cudagraph-capture-sizes 1 2 --mamba-ssm-cache-dtype float32"
    )
    assert configured(f"TINY {tuning}")[1] == configured("TINY")[1]
    assert capsys.readouterr().err.count(" has no effect: ") == 9


@pytest.mark.parametrize(
    "flags",
    [
        "--load-format dummy",
        "--mamba-ssm-cache-dtype float16",
        "--disable-sliding-window",
        "--structured-outputs-config.disable_any_whitespace true",
        "--speculative-config.rejection_sample_method synthetic",
        "--reasoning-parser-plugin mine.py --reasoning-parser mine",
        "--runner pooling",
        "--nnodes 2",
    ],
)
def test_a_flag_that_would_change_answers_or_placement_is_refused(configured, flags):
    with pytest.raises(ConfigError, match=flags.split()[0].split(".")[0].removesuffix("-plugin")):
        configured(f"TINY {flags}")


def test_newer_flags_and_shortened_names_set_our_keys(configured):
    offload = "--kv-transfer-config.kv_connector SimpleCPUOffloadConnector --kv-transfer-config"
    _, settings = configured(
        "TINY --tensor-parallel 2 --language-model-only --logprobs-mode processed_logprobs "
        f"{offload}.kv_connector_extra_config.cpu_bytes_to_use_per_rank {2**31} "
        "--weight-transfer-config.backend gloo --enable-force-include-usage"
    )
    [model] = settings.models
    assert (model.tensor_parallel_size, model.images.max_count, model.kv_host_gb) == (2, 0, 2)
    assert model.requests.logprobs_mode == "processed_logprobs"
    assert model.requests.defaults.stream_options["include_usage"]
    assert model.weight_updates.backend == "gloo"


def test_check_is_a_dry_run_of_the_same_command_line(tiny_model, tmp_path):
    def check(*words):
        result = CliRunner().invoke(app, ["check", *map(str, words)], catch_exceptions=False)
        return result.exit_code, result.output

    status, output = check(tiny_model, "-tp", 2, "-dcp", 2, "-cc.mode=3", "--port", 9)
    assert status == 0 and "each of 2 ranks" in output and output.count("has no effect") == 2
    status, output = check("--model", tiny_model, "--max-model-len", "1M")
    assert status == 1 and "only 2048 positions" in output
    status, output = check(tiny_model, "-pp", 2, "--enable-expert-parallel")
    assert status == 0 and "a slice of every expert" in output
    status, output = check(tiny_model, "-pp", 3)
    assert status == 1 and "at most 2 stages" in output
    (file := tmp_path / "vllm.yaml").write_text(yaml.safe_dump({"model": tiny_model}))
    assert check("--config", file)[0] == 0


@pytest.mark.parametrize("command", ["serve", "check", "run-batch"])
def test_help_lists_every_flag(command):
    listed = re.findall(r"--[\w-]+", CliRunner().invoke(app, [command, "--help"]).output)
    assert {flag_of(name) for name in FLAGS} <= set(listed)


def test_the_manual_lists_what_the_code_takes():
    assert vllm_manual.PAGE.read_text() == vllm_manual.page(), "run tests/support/vllm_manual.py"
