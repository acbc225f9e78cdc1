"""fleetwing chat"""

import contextlib
import re
import sys
import time
from typing import TYPE_CHECKING, Any

import typer

from fleetwing.cli.flags import MODEL, with_flags
from fleetwing.core.config import Config
from fleetwing.core.errors import ConfigError, RequestError
from fleetwing.core.logs import show_logs
from fleetwing.core.params import SamplingParams
from fleetwing.server.config import ServerConfig

if TYPE_CHECKING:
    from fleetwing.api.intake import Intake
    from fleetwing.api.job import Job
    from fleetwing.server.service import Service
    from fleetwing.text.formats.events import Reply

# A terminal would obey these, and a model's text must stay text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_flags(*Config.sections().values())
def chat(
    model: str = MODEL,
    system_prompt: str | None = typer.Option(None, help="The system message."),
    quick: str | None = typer.Option(None, "--quick", "-q", help="Answer this, then leave."),
    temperature: float | None = typer.Option(None, help="0 is greedy. Default: the model's."),
    max_tokens: int | None = typer.Option(None, help="Most tokens in a reply."),
    **options: Any,
) -> None:
    """Talk to a model in the terminal."""
    from fleetwing.cli.launch import launch
    from fleetwing.text.conversation import Conversation

    config = Config.from_options(model, **options)
    if len(config.lora.lora_modules) > 1:
        raise ConfigError("chat talks to one adapter, and --lora-modules names several.")
    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    show_logs()
    with launch(config, ServerConfig(watchdog_timeout=float("inf"))) as service:
        _speaker(service).render(Conversation([*system, {"role": "user", "content": "Hello"}]))
        if quick is not None:
            _answer(service, [*system, {"role": "user", "content": quick}], params)
        else:
            _converse(service, system, params)


def _converse(service: "Service", system: list[dict[str, str]], params: SamplingParams) -> None:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` history and editing.)
        _note("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves.")
    history = system
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            history = system
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [
                    *asked,
                    {"role": "assistant", "content": _answer(service, asked, params)},
                ]
            except RequestError as error:
                _note(f"{error} /clear starts afresh.")


def _answer(service: "Service", messages: list[dict[str, str]], params: SamplingParams) -> str:
    import asyncio

    from fleetwing.text.conversation import Conversation
    from fleetwing.text.formats.events import Reply

    job, reply = _speaker(service).chat(Conversation(messages), params), Reply()
    began = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_show(service, job, reply))
    print(flush=True)
    count = job.generated_tokens
    ending = {"length": ", cut short", "abort": ", stopped"}.get(job.choices[0].finish_reason or "")
    _note(f"{count} tokens, {count / (time.monotonic() - began):.0f} a second{ending or ''}")
    return reply.content


async def _show(service: "Service", job: "Job", reply: "Reply") -> None:
    from fleetwing.text.formats.events import Reasoning, Text

    job.stream()
    (choice,) = job.choices
    with service.client.submit(job) as ticket:
        while not choice.closed:
            await ticket.news()
            if job.error is not None:
                raise job.error
            for event in choice.read().events:
                if isinstance(event, Reasoning):
                    _note(_CONTROL.sub("", event.text), newline=False)
                elif isinstance(event, Text):
                    if reply.reasoning and not reply.content:
                        _note("\n")
                    print(_CONTROL.sub("", event.text), end="", flush=True)
                reply.extend([event])


def _note(text: str, newline: bool = True) -> None:
    typer.secho(text, dim=True, err=True, nl=newline)


def _speaker(service: "Service") -> "Intake":
    """The adapter, if one was named."""
    return next(iter(service.adapters.values()), service.intake)
