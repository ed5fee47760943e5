"""Guesses from a draft model or an MTP block: the same bits as plain decoding, and a pace that follows the gain."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.checkpoints import seed_weights
from tests.driving import answer, make_engine, make_request, opened, run
from tests.models.hybrids import write_hybrid
from whimbrel import LLM, SamplingParams, WhimbrelError
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.checkpoints.draft import with_draft
from whimbrel.core.sampling import OutputConstraint
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine
from whimbrel.engine.speculation import lookup, sources
from whimbrel.engine.speculation.pacer import Pacer

PROMPT = random.Random(0).sample(range(3, 1000), 45)
SEEDED = dict(temperature=0.8, top_k=3, seed=7)


@pytest.fixture
def eager(monkeypatch):
    """The model always guesses as far as it may, whatever the clock says, and lookup never does."""
    for method in ("may_guess", "is_worth_a_row", "is_worth_a_pass"):
        monkeypatch.setattr(Pacer, method, lambda *_: True)
    monkeypatch.setattr(lookup, "_MATCH_LENGTHS", ())


def drafting(folder, draft, **settings):
    checkpoint = with_draft(opened(str(folder)), str(draft))
    return Engine(checkpoint, EngineSettings(**{"kv_cache_memory": "64MiB", "threads": 1} | settings))


def blurred(folder, into):
    """A copy that often agrees with it, and often does not."""
    shutil.copytree(folder, into)
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    noisy = {
        name: x * (1 + 0.01 * torch.randn(x.shape, generator=generator)).to(x.dtype) for name, x in tensors.items()
    }
    save_file(noisy, into / "model.safetensors")
    return into


def traffic():
    """Alone and together, greedy and seeded, with and without logprobs, a penalty and a shared start."""
    return [
        make_request(PROMPT, "greedy", max_tokens=40),
        make_request(PROMPT[:40], "seeded", max_tokens=25, **SEEDED),
        make_request(PROMPT[::-1], "plain", max_tokens=12, logprobs=None),
        make_request(PROMPT[5:], "penalized", max_tokens=30, repetition_penalty=1.3, min_tokens=5),
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen2_sliding", "qwen3_5"])
def test_a_draft_model_changes_no_bit(name, eager, tiny_checkpoint, tmp_path):
    folder = tiny_checkpoint(name)
    expected = run(make_engine(folder, speculation="off", threads=1), *traffic())
    engine = drafting(folder, blurred(folder, tmp_path / "draft"))
    assert [run(engine, request)[0] for request in traffic()] == expected
    assert run(engine, *traffic()) == expected
    load = engine.load()
    assert 0.1 * load.num_model_draft_tokens < load.num_model_accepted_tokens < load.num_model_draft_tokens
    assert (load.num_draft_tokens, load.num_accepted_tokens) == (
        load.num_model_draft_tokens,
        load.num_model_accepted_tokens,
    )


@pytest.mark.parametrize("name", ["qwen2_sliding", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(name, eager, tiny_checkpoint):
    """Which shows that its cache is the model's: after a long prompt, for others beside it, and in the next turn."""
    engine = drafting(tiny_checkpoint(name), tiny_checkpoint(name))
    first = answer(engine, PROMPT * 7, max_tokens=20, **SEEDED)
    run(engine, make_request(PROMPT * 7 + first.token_ids + [9], max_tokens=20), *traffic()[:2])
    assert engine.load().num_model_accepted_tokens == engine.load().num_model_draft_tokens > 40


def test_a_wrong_guess_leaves_nothing_in_the_drafts_state(eager, tiny_checkpoint, tmp_path):
    """Each step's first guess is what the draft alone would answer to the same tokens."""
    folder = tiny_checkpoint("qwen3_5")
    draft = blurred(folder, tmp_path / "draft")
    alone = make_engine(draft, speculation="off", threads=1)
    for token_ids, guesses in drafts_of(drafting(folder, draft), max_tokens=16):
        assert guesses == answer(alone, token_ids, max_tokens=len(guesses)).token_ids


def test_guesses_keep_to_a_grammar_and_survive_preemption(eager, tiny_checkpoint):
    folder = tiny_checkpoint("qwen3")
    constraint = OutputConstraint(grammar="start: /[a-m ]{200}/")
    requests = [
        make_request(PROMPT, "shaped", max_tokens=30, ignore_eos=False, structured_outputs=constraint),
        *traffic()[:2],
    ]
    engine = drafting(folder, folder, kv_cache_memory=6 * 32 * 512, enable_prefix_caching=False)
    assert run(engine, *requests) == run(make_engine(folder, speculation="off", threads=1), *requests)
    assert engine.load().num_preemptions and engine.load().num_model_accepted_tokens


def drafts_of(engine, **sampling):
    """The tokens before each step that has guesses, and those."""
    drafts, plan = [], engine.scheduler.plan

    def noting():
        made = plan()
        drafts.extend((each.sequence.token_ids.tolist(), each.draft) for each in made.chunks if each.draft)
        return made

    engine.scheduler.plan = noting
    answer(engine, PROMPT, **sampling)
    assert len(drafts) > 3
    return drafts


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5_moe"])
def with_mtp(request, tmp_path_factory):
    """A checkpoint with such a block, its model in transformers, and the block made of transformers' layers."""
    folder = tmp_path_factory.mktemp("mtp")
    write_hybrid(request.param, folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    config, index = model.config, model.config.layer_types.index("full_attention")
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    block = torch.nn.ModuleDict({name: type(model.model.norm)(config.hidden_size) for name in norms})
    block["fc"] = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    block["layers"] = torch.nn.ModuleList([type(model.model.layers[index])(config, index)])
    own = {f"mtp.{name}": tensor for name, tensor in seed_weights(block, 5).state_dict().items()}
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
    return folder, model, block


def test_an_mtp_block_guesses_as_transformers_layers_do(with_mtp, eager):
    folder, model, block = with_mtp

    @torch.no_grad()
    def guesses_after(token_ids, count):
        hidden, following = model.model(torch.tensor([token_ids[:-1]])).last_hidden_state, token_ids[1:]
        for _ in range(count):
            embedded = model.model.embed_tokens(torch.tensor([following]))
            x = block.fc(torch.cat([block.pre_fc_norm_embedding(embedded), block.pre_fc_norm_hidden(hidden)], -1))
            rotation = model.model.rotary_emb(x, torch.arange(len(following)).expand(3, 1, -1))
            last = block.norm(block.layers[0](x, position_embeddings=rotation))[:, -1:]
            hidden, following = torch.cat([hidden, last], 1), [*following, int(model.lm_head(last).argmax())]
        return following[-count:]

    for token_ids, guesses in drafts_of(make_engine(folder, dtype="float32", threads=1), max_tokens=7):
        assert guesses == guesses_after(token_ids, len(guesses))


def test_an_mtp_block_changes_no_bit(with_mtp, eager, monkeypatch):
    monkeypatch.setattr(sources, "MTP_PROMPT_TOKENS", 20)
    requests = [*traffic(), make_request(PROMPT, "scored", max_tokens=5, prompt_logprobs=1)]
    expected = run(make_engine(with_mtp[0], speculation="off", threads=1), *requests)
    engine = make_engine(with_mtp[0], max_num_batched_tokens=32, threads=1)
    assert run(engine, *requests) == expected
    assert [run(engine, request)[0] for request in requests] == expected
    assert engine.load().num_model_draft_tokens > 100
    assert make_engine(with_mtp[0], speculation="lookup", threads=1).scheduler.proposer is None


def test_a_draft_with_another_vocabulary_is_refused_by_name(tiny_checkpoint, smolvlm, tmp_path):
    model, other = open_checkpoint(str(tiny_checkpoint("llama"))), tmp_path / "other"
    shutil.copytree(tiny_checkpoint("qwen3"), other)
    assert with_draft(model, str(smolvlm)).draft  # which only adds tokens
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(WhimbrelError, match=f"--draft-model {other} has another vocabulary: its token .* is 'b'"):
        with_draft(model, str(other))
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"vocab_size": 32000}))
    with pytest.raises(WhimbrelError, match="another vocabulary: 32,000 tokens, and the model 49,152"):
        with_draft(model, str(other))


def test_the_option_reaches_a_worker(tiny_checkpoint):
    folder, sampling = tiny_checkpoint("qwen3"), SamplingParams(temperature=1, max_tokens=40, seed=1, ignore_eos=True)
    expected = answer(make_engine(folder, speculation="off"), PROMPT, temperature=1, max_tokens=40, seed=1).token_ids
    with LLM(folder, draft_model=str(folder), threads=1) as llm:
        assert llm.generate(PROMPT, sampling, use_tqdm=False)[0].outputs[0].token_ids == expected
    with pytest.raises(WhimbrelError, match="--draft-model has no effect with --speculation off"):
        LLM(folder, draft_model=str(folder), speculation="off")


def simulated_speed_up(pacer, hit_rate, pass_cost, row_cost, rng, num_tokens=3000):
    """Of one answer on a machine whose plain step takes 1, with a draft that is always sure of itself."""
    seconds = made = num_unread = 0
    while made < num_tokens:
        num_rows, num_passes, num_right, chance, is_right = 1, 0, 0, 1.0, True
        goes_on = pacer.may_guess(1, max(num_unread - 8, 0))
        if goes_on and num_unread > 8:
            pacer.note_catch_up(num_unread * pass_cost / 20, num_unread)
            seconds += num_unread * pass_cost / 20
        while goes_on:
            num_passes, num_unread = num_passes + 1, 0
            pacer.note_pass(pass_cost)
            chance *= pacer.chance(0.9, True)
            if is_right:
                is_right = rng.random() < hit_rate
                pacer.note_guess(0.9, True, is_right)
            if goes_on := pacer.is_worth_a_row(chance, num_rows, 1):
                num_rows, num_right = num_rows + 1, num_right + is_right
                goes_on = num_rows < 6 and pacer.is_worth_a_pass([chance], num_rows, 1)
        step_seconds = 1 + row_cost * (num_rows - 1)
        pacer.note_step(step_seconds, num_rows, 1)
        if num_passes:
            pacer.note_gain(num_passes * pass_cost, num_rows, 1 + num_right, 1)
        seconds += step_seconds + num_passes * pass_cost
        made, num_unread = made + 1 + num_right, num_unread + 1
    return made / seconds


@pytest.mark.parametrize("row_cost", [0.02, 0.3, 1.0])
@pytest.mark.parametrize("pass_cost", [0.1, 0.5, 1.5])
@pytest.mark.parametrize("hit_rate", [0.0, 0.3, 0.6, 0.9])
def test_the_pace_loses_under_three_percent_and_finds_most_of_the_gain(hit_rate, pass_cost, row_cost):
    tokens = [sum(hit_rate**power for power in range(count + 1)) for count in range(6)]
    best = max(each / (1 + count * (pass_cost + row_cost)) for count, each in enumerate(tokens))
    speed_up = simulated_speed_up(Pacer(), hit_rate, pass_cost, row_cost, random.Random(0))
    assert speed_up > max(0.97, 0.88 * best)


def test_plain_steps_that_met_a_busy_moment_do_not_make_a_loss_look_like_a_gain():
    pacer = Pacer()
    for _ in range(5):
        pacer.note_step(4.0, 1, 1)
    assert simulated_speed_up(pacer, 1.0, 1.0, 0.4, random.Random(0), 1000) > 0.97


def test_the_pace_follows_the_text():
    pacer, rng = Pacer(), random.Random(0)
    speed_ups = [simulated_speed_up(pacer, hit_rate, 0.1, 0.1, rng, 1000) for hit_rate in (0.8, 0.0, 0.8)]
    assert speed_ups[0] > 1.7 and speed_ups[1] > 0.97 and speed_ups[2] > 1.4
