"""The real Claude Code and Codex, where they are on PATH, against a scripted model.

Each has an empty home, a made-up key and no other variable, with its telemetry and updates off.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.server.scripted import PROGRAM, call
from tests.server.servers import PATIENCE_SECONDS, serving, wait_for

pytestmark = pytest.mark.slow

KEY = "made-up"
NOTE = "The whimbrel has a curved bill."
CODEX_CONFIG = """
model = "tiny"
model_provider = "whimbrel"
model_context_window = 65536
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false

[model_providers.whimbrel]
name = "Whimbrel"
base_url = "http://127.0.0.1:{port}/v1"
env_key = "WHIMBREL_API_KEY"
"""


@pytest.fixture
def host(script):
    flags = ["--load-format", "dummy", "--served-model-name", "tiny", "--api-key", KEY, "--threads", 1]
    with serving(script.folder, *flags, program=PROGRAM) as server:
        yield server


@pytest.fixture
def home(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "note.txt").write_text(NOTE)
    return tmp_path


def run(home, variables, name, *arguments):
    folders = [Path(found).parent for each in (name, "node") if (found := shutil.which(each))]
    environment = {"HOME": str(home), "PATH": ":".join([*map(str, folders), "/usr/bin", "/bin"]), **variables}
    options = dict(cwd=home / "project", env=environment, stdin=subprocess.DEVNULL, timeout=PATIENCE_SECONDS)
    done = subprocess.run([name, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_cached(server, path):
    """A call, the answer to its result, and the second turn: each computes only what the last had not."""

    def logged():
        found = re.findall(rf"POST {path} 200 .* prompt=(\d+) cached=(\d+)", server.log)
        return len(found) >= 3 and [(int(prompt), int(cached)) for prompt, cached in found]

    first, second, third = wait_for(logged)
    assert second[1] > first[0] - 32 and third[1] > second[0] - 32, server.log


@pytest.mark.skipif(not shutil.which("claude"), reason="npm install @anthropic-ai/claude-code")
def test_claude_code_calls_a_tool_and_its_second_turn_is_cached(host, script, home):
    reading = "<think>\nI need the note.\n</think>\n\n" + call("Read", file_path=str(home / "project" / "note.txt"))
    script.say(reading, after={"And its legs?": "Long.", NOTE: "Curved.", "<|im_start|>tool\n": "The call failed."})
    variables = {
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{host.port}",
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": "tiny",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    claude = ["claude", "--output-format", "json", "-p"]
    assert json.loads(run(home, variables, *claude, "What is its bill like? See note.txt."))["result"] == "Curved."
    second = json.loads(run(home, variables, *claude, "--continue", "And its legs?"))
    assert (second["result"], second["modelUsage"]["tiny"]["contextWindow"]) == ("Long.", 65536)
    assert second["usage"]["cache_read_input_tokens"] > 10 * second["usage"]["input_tokens"]
    assert "I need the note." in script.prompts[-1]
    check_cached(host, "/v1/messages")


@pytest.mark.skipif(not shutil.which("codex"), reason="npm install @openai/codex")
def test_codex_calls_a_tool_and_its_second_turn_is_cached(host, script, home):
    reading = "<think>\nI need the note.\n</think>\n\n" + call("exec_command", cmd="cat note.txt")
    script.say(reading, after={"And its legs?": "Long.", NOTE: "Curved.", "<|im_start|>tool\n": "The call failed."})
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(port=host.port))
    codex = [{"WHIMBREL_API_KEY": KEY}, "codex", "exec", "--skip-git-repo-check"]
    assert run(home, *codex, "What is its bill like? See note.txt.").strip() == "Curved.", script.prompts[-1][-1000:]
    assert run(home, *codex, "resume", "--last", "And its legs?").strip() == "Long."
    assert "I need the note." in script.prompts[-1]
    check_cached(host, "/v1/responses")
