import json

import pytest

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cli import serve
from whimbrel.cli.main import main
from whimbrel.core.errors import StartupError
from whimbrel.serving.loading import sampling_defaults
from whimbrel.serving.settings import ServerSettings
from whimbrel.serving.system_prompt import SystemPrompt


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Runs `whimbrel serve` up to its launch, and gives the settings that it would have."""
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"max_position_embeddings": 2**18}}))
    monkeypatch.setenv("GEMMA4_MODEL_DIR", f"{tmp_path}/")

    def settings_of(args, defaults, **_):
        server, (model,) = serve._read_all_settings(args, defaults, ())
        return server, model.engine

    monkeypatch.setattr(serve, "launch", settings_of)
    return lambda *arguments: main(["serve", *arguments])


def test_the_model_s_folder_alone_brings_the_persona_server_s_defaults(launch, tmp_path):
    server, engine = launch()
    assert (server.host, server.port, server.names) == ("127.0.0.1", 8091, (tmp_path.name,))
    assert (engine.max_model_len, engine.lora_scale) == (131072, 0.45)
    assert (engine.max_cpu_memory, engine.max_gpu_memory) == (48 * 2**30, 14 * 2**30)


def test_flags_and_whimbrel_s_own_variables_win(launch, monkeypatch):
    for name, value in {"GEMMA4_PORT": "1", "GEMMA4_LORA_SCALE": "0", "GEMMA4_ALIAS": "a b"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("WHIMBREL_PORT", "2")
    server, engine = launch("--override-generation-config", '{"top_p": 0.5}')
    assert (server.port, server.names, engine.lora_scale) == (2, ("a b",), 0)
    assert server.override_generation_config == {"temperature": 0, "top_p": 0.5, "max_new_tokens": 256}
    assert launch("--port", "3")[0].port == 3


def test_the_variables_do_not_stray_onto_another_model(launch, caplog):
    server, engine = launch("another")
    assert (server, engine.max_cpu_memory) == (ServerSettings(model="another"), None)
    assert "GEMMA4_ variables are ignored" in caplog.text


@pytest.mark.parametrize("variable", ["PORT", "LORA_SCALE", "MAX_CPU_MEMORY", "TEMPLATE_PATH", "MODEL_DIR"])
def test_a_wrong_variable_is_named(launch, monkeypatch, capsys, variable):
    monkeypatch.setenv(f"GEMMA4_{variable}", "nonsense")
    assert launch() == 1
    assert f"GEMMA4_{variable} must be" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_system_prompt_is_the_same_whichever_editor_saved_it(tmp_path, encoding):
    (tmp_path / "prompt").write_bytes(" Un\r\ncourlis, é.\r\n".encode(encoding))
    assert SystemPrompt.read(str(tmp_path / "prompt")).text == "Un\ncourlis, é."


def test_a_missing_or_empty_system_prompt_stops_the_start(tmp_path):
    (tmp_path / "blank").write_text("\ufeff \n")
    for name, words in (("absent", "does not exist"), ("blank", "is empty")):
        with pytest.raises(StartupError, match=words):
            SystemPrompt.read(str(tmp_path / name))


@pytest.mark.parametrize(
    ("own", "overrides", "expected"),
    [
        ({"top_k": 5, "temperature": 0.6}, {"max_new_tokens": 7}, {"top_k": 5, "temperature": 0.6, "max_tokens": 7}),
        ({"do_sample": False}, {"temperature": 0.5}, {"temperature": 0.5}),
        ({"do_sample": False, "temperature": 0.6}, {"do_sample": True}, {"temperature": 0.6}),
        ({"temperature": 0.6}, {"do_sample": False}, {"temperature": 0}),
    ],
)
def test_overrides_go_over_the_checkpoint_s_generation_config(own, overrides, expected):
    assert sampling_defaults(Checkpoint("folder", {}, own), overrides) == expected


@pytest.mark.parametrize("text", ["{", "[]", '{"num_beams": 2}', '{"top_p": 2}', '{"do_sample": "no"}'])
def test_a_wrong_override_stops_the_start(text):
    with pytest.raises(StartupError, match="--override-generation-config"):
        overrides = ServerSettings(override_generation_config=text).override_generation_config
        sampling_defaults(Checkpoint("folder", {}, {}), overrides)
