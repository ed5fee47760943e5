"""One model: requests in, token ids out."""

from dataclasses import replace
from time import perf_counter

from whimbrel.checkpoints.adapters import Adapter, read_adapter, read_again
from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.events import CacheEvent, EngineLoad, PrefillProgress
from whimbrel.core.request import AdapterInfo, EngineInfo, MediaTensors, NewTokens, Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.core.work import doubling_position
from whimbrel.engine.cache.disk import DiskCache, DiskSettings
from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.cache.sizing import PoolSize, longest_sequence, size_pools
from whimbrel.engine.executor import ModelExecutor
from whimbrel.engine.media import media_planner
from whimbrel.engine.plan import Plan, Sampled
from whimbrel.engine.runner import Forward, InFlight, Runner
from whimbrel.engine.sampling.grammar import Grammars
from whimbrel.engine.sampling.penalties import Penalties
from whimbrel.engine.scheduler import Budgets, Scheduler
from whimbrel.engine.sequence import Sequence
from whimbrel.engine.speculation.loading import load_proposer
from whimbrel.engine.speculation.proposer import Proposer
from whimbrel.engine.speculation.sources import HiddenSource
from whimbrel.engine.towers import Towers
from whimbrel.models.caches import CacheSpec
from whimbrel.models.loader import load_model
from whimbrel.ops.backends import open_backend, step_tokens
from whimbrel.ops.interface import AsynchronousOps

# A tower's layer is about as wide as a decoder's, and a decoder has some 30: so this is a quarter of a full step.
_ENCODER_ROWS_PER_TOKEN = 8
# Of speech, at once. The pool keeps as many, and the keys and values of one take 245 MB in the largest Whisper.
_DEFAULT_WINDOWS = 16


class Engine:
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, warm_up: bool = True) -> None:
        """Load the model. Raises StartupError."""
        adapters = [read_adapter(name, path) for name, path in settings.adapter_paths]  # before the long wait
        self.executor = _open_executor(checkpoint, settings)
        try:
            self._start(checkpoint, settings, adapters)
            if warm_up:
                self._warm_up()
            if self.scheduler.proposer:
                self.scheduler.proposer.warm_up()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the processes of the other ranks, if any. The end of this process does that too."""
        self.executor.close()

    def _start(self, checkpoint: Checkpoint, settings: EngineSettings, adapters: list[Adapter]) -> None:
        executor = self.executor
        ops, loaded, model = executor.ops, executor.loaded, executor.model
        if checkpoint.task == "transcribe" and settings.max_num_seqs == EngineSettings.max_num_seqs:
            settings = replace(settings, max_num_seqs=_DEFAULT_WINDOWS)
        max_model_len = settings.max_model_len or model.max_positions
        if max_model_len > model.max_positions:
            raise StartupError(
                f"--max-model-len is {max_model_len}, but the model has {model.max_positions} positions."
            )
        for adapter in adapters:
            executor.attach(adapter)
        proposer = load_proposer(checkpoint, settings, executor, max_model_len)
        sizes = _size_pools(executor, settings, max_model_len, proposer)
        self.info = EngineInfo(
            device=ops.device,
            instruction_set=ops.instruction_set,
            num_threads=executor.num_threads,
            precision=loaded.precision,
            vocab_size=model.vocab_size,
            eos_token_ids=tuple(token_id for token_id in checkpoint.eos_token_ids if 0 <= token_id < model.vocab_size),
            max_model_len=max_model_len,
            max_num_seqs=settings.max_num_seqs,
            block_size=settings.block_size,
            kv_capacity_tokens=longest_sequence(sizes, settings.block_size),
            adapters=tuple(adapter.info for adapter in adapters),
        )
        num_tokens = step_tokens(settings)
        budgets = Budgets(
            settings.max_num_seqs,
            num_tokens,
            encoder_rows=_ENCODER_ROWS_PER_TOKEN * num_tokens,
            speculative_rows=ops.num_spare_rows if settings.speculation != "off" else 0,
            doubling_position=doubling_position(model.hidden_size) if ops.device == "cpu" else None,
        )
        self.grammars = Grammars(checkpoint.read_tokenizer().json if checkpoint.has_tokenizer else None, self.info)
        self._suppressed_ids = [each for each in checkpoint.suppressed_token_ids if 0 <= each < model.vocab_size]
        if checkpoint.task == "transcribe":  # its requests bring them, since some ask about a suppressed token
            self._suppressed_ids = []
        self._assemble(settings, sizes, budgets)
        self.scheduler.proposer = proposer
        if proposer and isinstance(proposer.source, HiddenSource):
            self.runner.hidden_reader = proposer.source
        if settings.prompt_cache_dir:
            disk_settings = _disk_settings(checkpoint, settings, executor)
            self.kv_cache.disk = DiskCache(disk_settings, self.kv_cache.groups, executor.transfer)

    def _assemble(self, settings: EngineSettings, sizes: list[PoolSize], budgets: Budgets) -> None:
        self._events: list[CacheEvent] = []
        self._failures: list[tuple[str, str]] = []
        self._waits_for_media = False
        # Other ranks take their tokens from the host, so they cannot be given any that the device is still choosing.
        self._plans_ahead = isinstance(self.executor.ops, AsynchronousOps) and settings.tensor_parallel_size == 1
        self._in_flight: InFlight | None = None
        self.kv_cache = KVCacheManager(sizes, self.info.block_size, settings.enable_prefix_caching, self._events)
        self.encoder_cache = EncoderCache(settings.encoder_cache_memory, self._events)
        self.media = media_planner(self.kv_cache, self.encoder_cache)
        self.scheduler = Scheduler(budgets, self.kv_cache, self.media)
        self.towers = Towers(self.executor.model, self.executor.adapters, self.encoder_cache)
        self.runner = Runner(self.executor, self.kv_cache, self.media)

    def add(self, request: Request) -> None:
        """Queue a request. Raises RequestError if it can never run."""
        self.info.check(request.prompt, request.sampling)
        self._check_media(request.prompt)
        self._check_adapters(request)
        if request.request_id in self.scheduler.sequences or request.request_id in self.grammars.pending:
            raise RequestError(f"The request {request.request_id} is already running.")
        info = self.info
        tower_adapters = tuple(use for use in request.adapters if use.digest in self.executor.adapters.tower_digests)
        sequence = Sequence(request, info.context_tokens, info.eos_token_ids, len(self.kv_cache.groups), tower_adapters)
        if self._suppressed_ids:
            stop_ids = sequence.stop_token_ids
            sequence.penalties = Penalties(request.sampling, sequence.num_prompt_tokens, stop_ids, self._suppressed_ids)
        if request.output_token_ids and len(sequence.token_ids) >= info.context_tokens:
            raise RequestError(
                f"The answer cannot go on: this worker holds only {info.context_tokens} tokens.", status=503
            )
        if request.sampling.structured_outputs:
            self.grammars.add(sequence)
        else:
            self.scheduler.add(sequence)
        self._waits_for_media = False

    def load_adapter(self, adapter: AdapterInfo) -> None:
        """Let requests use one more adapter. Raises RequestError, and then nothing has changed."""
        if adapter.digest not in self.executor.adapters.digests:
            try:
                self.executor.attach(read_again(adapter))
            except StartupError as error:
                raise RequestError(str(error), "lora") from None

    def abort(self, request_id: str) -> None:
        """Free a request's work; an unknown id is one that has just finished."""
        if sequence := self.scheduler.sequences.get(request_id):
            self.towers.give_up_on(sequence.request.prompt.media)
        self.grammars.remove(request_id)
        self.scheduler.remove(request_id)
        self._waits_for_media = False
        self._tidy_if_idle()

    def take_wanted_media(self) -> list[str]:
        """Digests whose tensors the engine lacks. Ask after each step; each is named once per need."""
        digests, self.towers.unasked = self.towers.unasked, []
        return digests

    def supply_media(self, digest: str, tensors: MediaTensors) -> None:
        """Answer `take_wanted_media`. Tensors that nobody needs any more are dropped."""
        self.towers.supply(digest, tensors)
        self._waits_for_media = False

    @property
    def has_work(self) -> bool:
        """Whether a step would do anything. False too while all requests wait for media."""
        if self.kv_cache.disk and self.kv_cache.disk.has_work:
            return True
        return bool(self.grammars.pending) or (bool(self.scheduler.sequences) and not self._waits_for_media)

    def step(self) -> list[NewTokens]:
        """Advance every running request as far as one token budget allows.

        On an asynchronous backend, this mostly leaves its step running and returns the tokens of the one before.
        """
        if self.grammars.pending:
            for sequence in self.grammars.take_ready(is_idle=self._waits_for_media or not self.scheduler.sequences):
                self.scheduler.add(sequence)
        if self.kv_cache.disk:
            self.kv_cache.disk.work(is_idle=self._waits_for_media or not self.scheduler.sequences)
        before, self._in_flight = self._in_flight, None
        started = perf_counter()
        plan = self.scheduler.plan()
        self._waits_for_media = bool(plan.to_encode) and not (plan.num_sequences or self.towers.encodings or before)
        forward = self.runner.forward(plan, before)
        # Only now are the tokens of the step before needed, for penalties and grammars. The device is busy meanwhile.
        news = self._commit(before.plan, before.wait()) if before else []
        if self._plans_ahead and not self._is_for_guessing(plan):
            self._in_flight = self.runner.queue_sample(forward)
        if self._in_flight:
            self.scheduler.assume_done(plan, self._in_flight.sequences)
        else:
            news += self._commit(plan, self._sample(forward))
        if proposer := self.scheduler.proposer:
            proposer.finish_step(plan, None if before or self._in_flight else perf_counter() - started)
        self._run_towers(plan)
        self._tidy_if_idle()
        return news

    def take_failures(self) -> list[tuple[str, str]]:
        """(request id, cause) of the requests that were dropped since the last call."""
        failures, self._failures = self._failures, []
        return failures

    def take_events(self) -> list[CacheEvent]:
        """Cache changes since the last call. They pile up until taken."""
        events = self._events.copy()
        self._events.clear()
        return events

    def prefills(self) -> list[PrefillProgress]:
        """Of the running prompts that someone watches."""
        return [
            PrefillProgress(each.request.request_id, each.num_computed_tokens, each.num_cached_tokens)
            for each in self.scheduler.running
            if each.request.is_watched and not each.num_output_tokens
        ]

    def load(self) -> EngineLoad:
        scheduler, totals, disk = self.scheduler, self.scheduler.totals, self.kv_cache.disk
        return EngineLoad(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + len(self.grammars.pending),
            num_pending_tokens=scheduler.num_pending_tokens,
            kv_cache_usage=self.kv_cache.usage,
            num_prompt_tokens=totals["prompt_tokens"],
            num_cached_tokens=totals["cached_tokens"],
            num_output_tokens=totals["output_tokens"],
            num_preemptions=totals["preemptions"],
            num_encoder_hits=totals["encoder_hits"],
            num_encoder_misses=totals["encoder_misses"],
            num_drafts=totals["drafts"],
            num_draft_tokens=totals["draft_tokens"],
            num_accepted_tokens=totals["accepted_draft_tokens"],
            num_model_draft_tokens=scheduler.proposer.num_guesses if scheduler.proposer else 0,
            num_model_accepted_tokens=scheduler.proposer.num_accepted if scheduler.proposer else 0,
            num_restored_tokens=disk.num_restored_tokens if disk else 0,
            num_saved_bytes=disk.num_written_bytes if disk else 0,
            num_disk_errors=disk.num_errors if disk else 0,
            num_unsaved_blocks=len(disk.unsaved) if disk else 0,
        )

    def _check_adapters(self, request: Request) -> None:
        for use in request.adapters:
            if use.digest not in self.executor.adapters.digests:
                raise RequestError(f"The adapter {use.digest[:12]} is not loaded; its files may have changed.", "lora")

    def _check_media(self, prompt: Prompt) -> None:
        longest = max((end - start for start, end in prompt.spans), default=0)
        if longest > self.executor.model.max_span_tokens:
            raise RequestError(f"A media item has {longest} tokens in a row, more than this model takes at once.")
        self.media.check(prompt)

    def _is_for_guessing(self, plan: Plan) -> bool:
        """A guess follows from the latest token, so a step with rows to spare for guesses waits for its tokens."""
        return 2 * plan.num_sequences <= self.scheduler.budgets.speculative_rows

    def _sample(self, forward: Forward) -> Sampled:
        return self.runner.sample(forward)

    def _commit(self, plan: Plan, sampled: Sampled) -> list[NewTokens]:
        news = self.scheduler.commit(plan, sampled)
        while self.scheduler.failed:
            sequence = self.scheduler.failed.pop(0)
            self._fail(sequence, _why_no_token(sequence))
        return news

    def _run_towers(self, plan: Plan) -> None:
        for key, cause in self.towers.advance(plan).items():
            for sequence in [each for each in self.scheduler.running if key in self.media.unread_keys(each)]:
                self._fail(sequence, cause)

    def _fail(self, sequence: Sequence, cause: str) -> None:
        self.abort(sequence.request.request_id)
        self._failures.append((sequence.request.request_id, cause))

    def _tidy_if_idle(self) -> None:
        """No further step would do it."""
        if not self.scheduler.sequences:
            self.towers.keep_only({})
            self._in_flight = None

    def _warm_up(self) -> None:
        """Record the step and touch the weights now, so that the first user waits for neither."""
        self.add(Request("warm-up", Prompt([0]), SamplingParams(temperature=0, max_tokens=1)))
        while self.has_work:
            self.step()
        if failures := self.take_failures():
            raise StartupError(f"{failures[0][1]} Its weights may be damaged; download them again.")
        self.scheduler.totals.clear()


def _why_no_token(sequence: Sequence) -> str:
    failure = sequence.grammar_state.failure if sequence.grammar_state else None
    return failure or "The model gave no finite logit to any token that the request allows."


def _open_executor(checkpoint: Checkpoint, settings: EngineSettings) -> ModelExecutor:
    if settings.tensor_parallel_size > 1:
        from whimbrel.engine.parallel.leader import Leader

        return Leader(checkpoint, settings)
    ops = open_backend(settings)
    return ModelExecutor(ops, load_model(checkpoint, settings, ops))


def _disk_settings(checkpoint: Checkpoint, settings: EngineSettings, executor: ModelExecutor) -> DiskSettings:
    from whimbrel.engine.cache.fingerprint import fingerprint

    assert settings.prompt_cache_dir
    return DiskSettings(
        folder=settings.prompt_cache_dir,
        cap_bytes=settings.prompt_cache_size,
        fingerprint=fingerprint(checkpoint, settings, executor),
        label=f"{executor.loaded.precision:8} {checkpoint.folder}",
        num_ranks=settings.tensor_parallel_size,
        block_bytes=list(_block_bytes(executor, settings.block_size).values()),
    )


def _block_bytes(executor: ModelExecutor, block_size: int) -> dict[CacheSpec, int]:
    groups = executor.loaded.cache_groups
    return {group.spec: group.num_layers * group.spec.bytes_per_block(executor.ops, block_size) for group in groups}


def _size_pools(
    executor: ModelExecutor, settings: EngineSettings, max_model_len: int, proposer: Proposer | None
) -> list[PoolSize]:
    max_step_tokens = step_tokens(settings) + executor.model.max_span_tokens  # a span may run past the budget
    memory_bytes = settings.kv_cache_memory
    if memory_bytes is None:
        free_bytes = executor.free_memory_bytes(max_step_tokens)
        if proposer and executor.ops.device == "cpu":  # where its pages count as free until they are filled
            free_bytes -= min(proposer.runner.num_bytes, free_bytes // 2)
        memory_bytes = int(settings.gpu_memory_utilization * free_bytes)
    return size_pools(
        _block_bytes(executor, settings.block_size),
        memory_bytes,
        block_size=settings.block_size,
        max_model_len=max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_step_tokens=max_step_tokens,
    )
