import re
import subprocess
import sys
import tomllib

import pytest

from whimbrel.cli import serve
from whimbrel.cli.flags import Parser, read_settings
from whimbrel.cli.main import main
from whimbrel.compat.other_commands import FLAG_ADVICE
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.serving.loading import find_checkpoint
from whimbrel.serving.settings import ServerSettings


def settings_from(kind, *arguments):
    parser = Parser()
    serve.add_arguments(parser)
    return read_settings(parser.parse_args(arguments), kind)


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "whimbrel.cli", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: whimbrel")
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "starlette"}


def test_the_version_is_the_package_s(capsys, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"whimbrel {project['version']}\n"


def test_a_flag_wins_over_its_variable_and_that_over_the_default(monkeypatch):
    monkeypatch.delenv("WHIMBREL_DEVICE", raising=False)
    for name, value in {
        "MAX_NUM_SEQS": "3",
        "ENFORCE_EAGER": "1",
        "HTTP_PORT": "81",
        "SERVED_MODEL_NAME": "a b",
    }.items():
        monkeypatch.setenv(f"WHIMBREL_{name}", value)
    assert settings_from(EngineSettings) == EngineSettings(max_num_seqs=3, enforce_eager=True)
    assert settings_from(EngineSettings, "--max_num_seqs=4", "--no-enforce-eager") == EngineSettings(max_num_seqs=4)
    assert settings_from(ServerSettings) == ServerSettings(port=81, served_model_name=("a", "b"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serv"], "choose from"),
        (["serve"], "Name a model"),
        (["chat", "a", "b"], "'b' is one argument too many"),
        (["serve", "a", "--model", "b"], "name one model"),
        (["serve", "a", "--max-model-length", "5"], "did you mean --max-model-len?"),
        (["serve", "-hf", "a/b"], "no flag -hf: give the file, or OWNER/REPO:Q4_K_M, as the first argument"),
        (["serve", "a", "--ctx-size=8192"], "use --max-model-len"),
        (["run", "a"], "use `whimbrel chat MODEL`"),
        (["list", "--log-level", "loud"], "--log-level must be one of"),
        (["serve", "a", "--port"], "--port"),
        (["serve", "a", "--port", "99999"], "--port must be a whole number from 0 to 65535"),
        (["serve", "a", "-q", "awq"], "--quantization must be one of"),
    ],
)
def test_a_wrong_command_line_gets_one_sentence(capsys, arguments, words):
    with pytest.raises(SystemExit) as caught:
        sys.exit(main(arguments))
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert caught.value.code in (1, 2)


def test_the_flags_that_newcomers_are_sent_to_exist(pytestconfig):
    parser = Parser()
    serve.add_arguments(parser)
    guide = (pytestconfig.rootpath / "docs/migrating.md").read_text()
    tables = [block.splitlines() for block in guide.split("\n\n") if re.match(r"\|.*\| Here \|", block)]
    ours = [row.split(" | ")[1] for table in tables for row in table[2:]]
    named = set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join([*ours, *FLAG_ADVICE.values()])))
    assert len(named) > 20
    assert named - parser._option_string_actions.keys() == {"--log-level"}  # which every command has


def test_a_misspelt_variable_gets_a_notice_and_a_foreign_one_none(caplog, monkeypatch):
    monkeypatch.setenv("WHIMBREL_MAX_MODEL_LENGTH", "5")
    monkeypatch.setenv("WHIMBREL_SERVICE_HOST", "a")
    main(["serve"])
    assert caplog.messages == ["WHIMBREL_MAX_MODEL_LENGTH is ignored; did you mean WHIMBREL_MAX_MODEL_LEN?"]


def test_vllm_s_switches_for_adapters_and_tools_get_a_notice(caplog):
    flags = ["--enable-lora", "--max-lora-rank", "8", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    assert settings_from(ServerSettings, *flags) == ServerSettings()
    assert len(caplog.messages) == 4


def test_an_adapter_s_folder_as_the_model_gets_a_pointer_to_the_flag(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    with pytest.raises(StartupError, match=f"some/base, and add --lora {tmp_path}"):
        find_checkpoint(ServerSettings(model=str(tmp_path)), EngineSettings())


def test_a_wrong_variable_is_named(capsys, monkeypatch):
    monkeypatch.setenv("WHIMBREL_PORT", "tcp://elsewhere")
    assert main(["serve", "a"]) == 1
    assert "WHIMBREL_PORT must be a whole number" in capsys.readouterr().err
