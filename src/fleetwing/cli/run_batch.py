"""fleetwing run-batch"""

import sys
from pathlib import Path
from typing import Any

import typer

from fleetwing.cli.flags import with_flags
from fleetwing.core.config import Config
from fleetwing.core.errors import ConfigError
from fleetwing.core.logs import show_logs
from fleetwing.server.config import ServerConfig

_MODEL = typer.Argument(None, help="A hub id or a folder.", metavar="MODEL", show_default=False)
_INPUT = typer.Option(..., "--input-file", "-i", help="Requests, one JSON object a line.")
_OUTPUT = typer.Option(..., "--output-file", "-o", help="Results. If it exists, the run resumes.")


@with_flags(*Config.sections().values())
def run_batch(
    model: str | None = _MODEL,
    input_file: Path = _INPUT,
    output_file: Path = _OUTPUT,
    model_flag: str | None = typer.Option(None, "--model", help="MODEL, given as a flag."),
    **options: Any,
) -> None:
    """Run a file of requests in OpenAI's batch format. Run it again to resume."""
    import asyncio

    from tqdm import tqdm

    from fleetwing.cli.launch import launch
    from fleetwing.server.batch_files import Journal, read_lines

    if input_file.exists() and output_file.exists() and input_file.samefile(output_file):
        raise ConfigError("--input-file and --output-file are the same file.")
    lines = read_lines(input_file)
    model = model or model_flag or _model_named_in([line.data for line in lines])
    config = Config.from_options(model, **options)
    show_logs()
    journal = Journal(
        output_file, lines, config.text.served_model_name or model, *config.lora.modules()
    )
    earlier = len(journal.done)
    if earlier < len(lines):
        with launch(config, ServerConfig(watchdog_timeout=float("inf"))) as service:
            from fleetwing.server import batch

            with tqdm(total=len(lines), initial=earlier, unit="line", mininterval=0.5) as progress:
                asyncio.run(batch.run_batch(service, lines, journal, progress.update))
    journal.finish()
    print(
        f"{len(lines) - journal.failed:,} lines succeeded and {journal.failed:,} failed"
        + (f"; {earlier:,} were done before" if earlier else "")
        + f". The results are in {output_file}.",
        file=sys.stderr,
    )
    raise typer.Exit(1 if journal.failed == len(lines) else 0)


def _model_named_in(lines: list[bytes]) -> str:
    """With no MODEL on the command line, the one that the requests agree on."""
    import json

    names = set()
    for line in lines:
        try:
            names.add(json.loads(line)["body"]["model"])
        except (ValueError, TypeError, KeyError, RecursionError):
            continue
    if len(names) != 1 or not isinstance(name := names.pop(), str):
        raise ConfigError(
            "The requests do not name exactly one model.", fix="Give MODEL on the command line."
        )
    return name
