"""`whimbrel run-batch`: a file of requests in, a file of replies out."""

import argparse
import sys
from pathlib import Path

from whimbrel.cli.local import add_model_flags, local_model
from whimbrel.core.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL -i in.jsonl -o out.jsonl [flags]"
    parser.add_argument("given_model", nargs="?", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--model", help="the same as MODEL")
    parser.add_argument("-i", "--input-file", type=Path, required=True, metavar="FILE", help="one request a line")
    parser.add_argument(
        "-o", "--output-file", type=Path, required=True, metavar="FILE", help="if it exists, the run goes on from it"
    )
    add_model_flags(parser)


def run(args: argparse.Namespace) -> int:
    from whimbrel.api.batch_files import BatchFiles

    if len(models := {args.given_model, args.model} - {None}) != 1:
        raise StartupError("Name one model, as in `whimbrel run-batch MODEL -i in.jsonl -o out.jsonl`.")
    (args.model,) = models
    try:
        files = BatchFiles(args.input_file, args.output_file, args.model)
        num_kept = files.num_answered
        if num_kept < files.num_requests:
            with local_model(args) as model:
                from whimbrel.api.http.batch import answer_all

                model.run(answer_all(model.state, files))
            files.put_in_order()
    except OSError as error:
        name = error.filename or args.output_file
        raise StartupError(f"{name} cannot be used ({error.strerror}); mend that, and run this again.") from None
    kept = f" ({num_kept} from an earlier run)" if num_kept else ""
    print(f"{files.num_answered} answered{kept}, {files.num_failed} failed: {args.output_file}", file=sys.stderr)
    return 0
