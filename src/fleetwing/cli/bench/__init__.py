"""fleetwing bench"""

import json
import os
from pathlib import Path

import typer

from fleetwing.core.errors import ConfigError, EngineError
from fleetwing.server.config import API_KEY_VARIABLES

_JSON = typer.Option(None, "--json", help="Write the settings and figures here.")
_PLOT = typer.Option(None, "--plot", help="Draw latency against throughput in this SVG file.")


def bench(
    base_url: str = typer.Option("http://127.0.0.1:8000", help="The server, with or without /v1."),
    model: str | None = typer.Option(None, help="Default: the first that the server lists."),
    api_key: str | None = typer.Option(None, help="Default: the variable FLEETWING_API_KEY."),
    max_concurrency: str = typer.Option("1,8,32", help="Requests at once: one run for each."),
    num_prompts: int | None = typer.Option(
        None, min=1, help="Requests in a run. Default: 4 times its concurrency."
    ),
    input_len: int = typer.Option(128, min=1, help="Random words in a prompt; about a token each."),
    output_len: int = typer.Option(128, min=1, help="Tokens to generate for each."),
    request_rate: float = typer.Option(0, min=0, help="Poisson arrivals a second; 0 is at once."),
    chat: bool = typer.Option(False, "--chat", help="Use chat completions, not completions."),
    ignore_eos: bool = typer.Option(True, help="Switch off for servers that refuse this field."),
    extra_body: str = typer.Option("{}", metavar="JSON", help="Fields to add to each request."),
    seed: int | None = typer.Option(None, help="Repeat the same prompts, which may hit a cache."),
    timeout: float = typer.Option(600, min=1, help="Seconds that a request may take."),
    json_file: Path | None = _JSON,
    plot_file: Path | None = _PLOT,
) -> None:
    """Measure the throughput and latency of any OpenAI-compatible server."""
    import asyncio
    from dataclasses import asdict

    from fleetwing.cli.bench.load import Workload, measure
    from fleetwing.cli.bench.report import plot, table

    levels = [int(n) if n.strip().isdecimal() else 0 for n in max_concurrency.split(",")]
    if not all(levels):
        raise ConfigError(f"--max-concurrency must be like 1,8,32; got {max_concurrency!r}.")
    try:
        extra = {"ignore_eos": True} if ignore_eos else {}
        extra |= {**json.loads(extra_body)}
    except (ValueError, TypeError):
        raise ConfigError(f"--extra-body must be a JSON object; got {extra_body!r}.") from None
    if plot_file and plot_file.suffix.lower() != ".svg":
        raise ConfigError(f"--plot writes SVG, so {plot_file} must end in .svg.")
    for path in filter(None, (json_file, plot_file)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"{path} cannot be written.")
    url = base_url if "://" in base_url else f"http://{base_url}"
    url = url.rstrip("/").removesuffix("/v1") + "/v1"
    workload = Workload(
        url, model, chat, num_prompts, input_len, output_len, request_rate, extra, seed, timeout
    )
    key = api_key or os.environ.get(API_KEY_VARIABLES[0])
    workload, runs = asyncio.run(measure(workload, levels, key))
    print(table(runs))
    if json_file:
        document = {"settings": asdict(workload), "runs": runs}
        json_file.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    if plot_file:
        plot_file.write_text(plot(runs, workload.model or ""), encoding="utf-8")
    if errors := [error for run in runs for error in run["errors"]]:
        failed = sum(run["failed"] for run in runs)
        raise EngineError(f"{failed} requests failed and are not in the figures: {errors[0]}")
