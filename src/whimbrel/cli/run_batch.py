"""`whimbrel run-batch`: a file of requests in, a file of replies out."""

import argparse
import errno
import sys
from pathlib import Path

from whimbrel.cli.local import add_local_flags, local_model
from whimbrel.cli.model import add_model_argument, take_model
from whimbrel.core.errors import StartupError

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
    from whimbrel.offline.batch_files import BatchFiles

    take_model(args)
    if not args.model:
        raise StartupError("Name a model, as in `whimbrel run-batch MODEL -i in.jsonl -o out.jsonl`.")
    try:
        files = BatchFiles(args.input_file, args.output_file, args.model)
        num_kept = files.num_answered
        if num_kept < files.num_requests:
            with local_model(args) as (registry, runtime):
                from whimbrel.server.openai.batch import answer_all

                runtime.run(answer_all(registry, files))
            files.put_in_order()
    except OSError as error:
        name = error.filename or args.output_file
        advice = "make room, and run this again to go on" if error.errno in _FULL else "mend that, and run this again"
        raise StartupError(f"{name} cannot be used ({error.strerror}); {advice}.") from None
    kept = f" ({num_kept} from an earlier run)" if num_kept else ""
    print(f"{files.num_answered} answered{kept}, {files.num_failed} failed: {args.output_file}", file=sys.stderr)
    return 0
