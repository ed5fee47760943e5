"""`whimbrel run-batch`: a file of requests in, a file of replies out."""

import argparse
import errno
import sys
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from whimbrel.cli.flags import read_settings
from whimbrel.cli.local import add_local_flags, local_model
from whimbrel.cli.model import add_model_argument, leave_cores_to_workers, take_model
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.settings import ModelSettings

if TYPE_CHECKING:
    from whimbrel.offline.batch_files import BatchFiles
    from whimbrel.offline.provenance import Provenance

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL -i in.jsonl -o out.jsonl [flags]"
    add_model_argument(parser)
    parser.add_argument("--model", help="the same as MODEL")
    parser.add_argument("-i", "--input-file", type=Path, required=True, metavar="FILE", help="one request a line")
    parser.add_argument(
        "-o", "--output-file", type=Path, required=True, metavar="FILE", help="if it exists, the run goes on from it"
    )
    add_local_flags(parser)


def run(args: argparse.Namespace) -> int:
    leave_cores_to_workers()
    from whimbrel.offline.batch_files import BatchFiles, locked

    take_model(args)
    if not args.model:
        raise StartupError("Name a model, as in `whimbrel run-batch MODEL -i in.jsonl -o out.jsonl`.")
    files = None
    try:
        with locked(args.output_file):
            files = BatchFiles(args.input_file, args.output_file, args.model, cache(partial(_provenance, args)))
            num_kept = files.num_answered
            if num_kept < files.num_requests:
                _answer(args, files)
    except KeyboardInterrupt:
        kept = f"{files.num_answered} of {files.num_requests} answers are" if files else "Earlier answers are"
        print(f"Stopped. {kept} kept in {args.output_file}; run the same command to go on.", file=sys.stderr)
        raise
    except OSError as error:
        is_lock = str(error.filename).endswith(".lock")
        name = args.output_file if is_lock or not error.filename else error.filename
        advice = "make room, and run this again to go on" if error.errno in _FULL else "mend that, and run this again"
        raise StartupError(f"{name} cannot be used ({error.strerror}); {advice}.") from None
    if files.num_cut_off:
        num_whole = files.num_answered - files.num_cut_off
        print(
            f'{num_whole} whole, {files.num_cut_off} cut off at the token limit (finish_reason "length")',
            file=sys.stderr,
        )
    kept = f" ({num_kept} from an earlier run)" if num_kept else ""
    print(f"{files.num_answered} answered{kept}, {files.num_failed} failed: {args.output_file}", file=sys.stderr)
    return 0


def _answer(args: argparse.Namespace, files: "BatchFiles") -> None:
    with local_model(args) as (registry, runtime):
        from whimbrel.server.openai.batch import answer_all

        files.provenance()  # now, while the files are those that were loaded
        runtime.run(answer_all(registry, files))
    files.put_in_order()


def _provenance(args: argparse.Namespace) -> "Provenance":
    from whimbrel.offline.provenance import provenance_of
    from whimbrel.serving.loading import find_checkpoint

    engine, prompts = read_settings(args, EngineSettings), read_settings(args, PromptSettings)
    checkpoint = find_checkpoint(ModelSettings(model=args.model, revision=args.revision), engine)
    return provenance_of(checkpoint, engine, prompts)
