"""Several models on the command line, and the file of --config."""

import pytest

from whimbrel.cli import serve
from whimbrel.cli.flags import Parser
from whimbrel.core.errors import StartupError

CLEAN = """
port = 9000
max-num-seqs = 7

[models.chat]
model = "org/chat"
max_num_seqs = 3
served-model-name = ["gpt-4o"]
system-prompt-file = "prompts/chat.md"
lora-modules = { poet = "adapters/poet" }
override-generation-config = { temperature = 0 }

[models."org/embedder-v1.5"]
idle-timeout = 0

[models.local]
"""


def read(*arguments):
    parser = Parser()
    serve.add_arguments(parser)
    args = parser.parse_args([*map(str, arguments)])
    args.model = args.given_models[0] if args.given_models else None
    return serve._read_all_settings(args, {}, args.given_models[1:])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_gives_each_model_its_settings(tmp_path, encoding, newline):
    (tmp_path / "local").mkdir()
    (tmp_path / "models.toml").write_text(CLEAN, encoding, newline=newline)
    settings, (chat, embedder, local) = read("--config", tmp_path / "models.toml")
    assert settings.port == 9000
    assert (chat.settings.model, chat.names) == ("org/chat", ("chat", "gpt-4o", "poet"))
    assert chat.settings.system_prompt_file == str(tmp_path / "prompts/chat.md")
    assert chat.engine.lora_modules == (f"poet={tmp_path}/adapters/poet",)
    assert chat.settings.override_generation_config == {"temperature": 0}
    assert (embedder.settings.model, embedder.settings.idle_timeout) == ("org/embedder-v1.5", 0)
    assert (local.settings.model, local.names) == (str(tmp_path / "local"), ("local",))
    assert [spec.engine.max_num_seqs for spec in (chat, embedder, local)] == [3, 7, 7]


def test_a_flag_wins_over_the_top_of_the_file_but_not_over_a_table(tmp_path):
    (tmp_path / "models.toml").write_text(CLEAN)
    settings, specs = read("first", "--config", tmp_path / "models.toml", "--port", 1, "--max-num-seqs", 5)
    assert settings.port == 1
    assert [(spec.names[0], spec.engine.max_num_seqs) for spec in specs[:3]] == [
        ("first", 5),
        ("chat", 3),
        ("org/embedder-v1.5", 5),
    ]


def test_models_divide_the_memory_for_kv():
    shares = [read(*models)[1][0].engine.gpu_memory_utilization for models in ("a", "ab", "abcdef")]
    assert shares == pytest.approx([0.9, 0.45, 0.3])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: a", "must be TOML"),
        ("prot = 1", "did you mean port"),
        ("[models.a]\nport = 1", "port is a setting of the whole server"),
        ("[models.qwen2.5]\nthreads = 1", r'needs quotes: \[models."qwen2.5"\]'),
        ('[[models]]\nmodel = "a"', r"\[models.NAME\]"),
        ('[model.a]\nmodel = "a"', r"\[models.NAME\]"),
        ("[models.a]\nthreads = 0", r"\[models.a\] of .* threads must be a whole number"),
        ("[models.a]\nthreads = true", "threads must have a value other than true"),
        ("[models.a]\nmodel = 7", "model must be a string"),
        ("[models.a]\nserved-model-name = 7", "must be a string or a list"),
        ("[models.a]\nmax-num-seqs = 1\nmax_num_seqs = 2", "set twice"),
        ('[models.a]\n[models.b]\nlora-modules = { a = "x" }', "Two models answer to a"),
        ('lora = "x"\n[models.a]\n[models.b]', "--lora is for one model"),
        ("router-port = 7000\n[models.a]\n[models.b]", "a server of one model"),
    ],
)
def test_a_fault_in_the_file_is_named(tmp_path, text, cause):
    (tmp_path / "models.toml").write_text(text)
    with pytest.raises(StartupError, match=cause):
        read("--config", tmp_path / "models.toml")
