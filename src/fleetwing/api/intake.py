"""Checks prompts and parameters, and turns them into jobs. Nothing unchecked reaches the engine."""

import copy
import itertools
import random
import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec

from fleetwing.api.assets import TextAssets
from fleetwing.api.job import Choice, Job, Prompt
from fleetwing.api.sampling import SamplingRules
from fleetwing.core.config import Config
from fleetwing.core.errors import ModelError, RequestError
from fleetwing.core.logs import logger
from fleetwing.core.output import EngineInfo
from fleetwing.core.params import SamplingParams
from fleetwing.core.request import Adapter, Images, Request
from fleetwing.text.chat import ChatPrompt
from fleetwing.text.conversation import Conversation
from fleetwing.text.detokenizer import Detokenizer
from fleetwing.text.lark import Lark
from fleetwing.text.tokenizer import TextTooLong, Tokenizer, check_unicode

if TYPE_CHECKING:
    from fleetwing.text.processor import ImageProcessor

_PLAIN = ChatPrompt("", [], None, None, frozenset(), frozenset())
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "multi_modal_data", "cache_salt"}
_LONGEST_SALT = 1024
_TOKEN_BYTES = 48  # An integer object, its place in a list, and the scheduler's copy.


class Intake:
    """Safe to share between threads."""

    def __init__(self, config: Config, assets: TextAssets, info: EngineInfo) -> None:
        self.adapter: Adapter | None = None
        self._ids, self._seeds = itertools.count(), random.Random(config.model.seed)
        self._use(assets, info)
        self._processor: ImageProcessor | None = None
        self._no_images = "This model does not take images."
        if info.accepts_images and self.tokenizer:
            from fleetwing.text import processor

            try:
                self._processor = processor.ImageProcessor(config)
            except ModelError as error:
                self._no_images = str(error)
                logger.warning("%s Only text will be served.", error)

    def with_adapter(self, adapter: Adapter, assets: TextAssets) -> Self:
        other, size = copy.copy(self), adapter.vocab_size or self.info.vocab_size
        other.adapter = adapter
        other._use(assets, msgspec.structs.replace(self.info, vocab_size=size))
        if size > self.info.vocab_size and self._processor:  # It has the model's own tokenizer.
            other._processor, other._no_images = None, "An adapter with new tokens takes no images."
        return other

    def _use(self, assets: TextAssets, info: EngineInfo) -> None:
        self.assets = assets
        self.info, self.tokenizer, self._chat = info, assets.tokenizer, assets.chat
        end_ids = assets.defaults.end_ids
        if self.tokenizer and self.tokenizer.end_id is not None:
            end_ids |= {self.tokenizer.end_id}
        self._end_ids = end_ids
        self._special = self.tokenizer.special_ids | end_ids if self.tokenizer else frozenset()
        self.defaults = assets.defaults.sampling
        self._rules = SamplingRules(self.defaults, end_ids, info.vocab_size, self._seeds)
        token = Annotated[int, msgspec.Meta(ge=0, lt=info.vocab_size)]
        self._token_list: Any = list[token]

    @property
    def accepts_images(self) -> bool:
        return self._processor is not None

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"{field} needs a tokenizer, and --skip-tokenizer-init loads none.", field=field
            )
        return self.tokenizer

    def completion(
        self,
        prompts: Sequence[Any],
        params: SamplingParams,
        *,
        special: bool = True,
        salt: str = "",
    ) -> Job:
        """Each prompt is a text, a list of token ids, or a dict with vLLM's keys."""
        job, extras = _new_job(params, self.tokenizer), _PLAIN
        if (constraint := job.params.structured_outputs) is not None:
            lark = Lark(self.need_tokenizer("structured_outputs").added)
            grammar = lark.finish(lark.constraint(constraint, "structured_outputs"))
            extras = ChatPrompt("", [], grammar, None, frozenset(), frozenset())
        for given in prompts:
            body, sources, own_salt = _unpack(given)
            images = None
            if isinstance(body, str):
                ids, images = self.encode(body, sources, special=special, field="prompt")
            elif sources:
                raise RequestError("Images go with a text prompt, not token ids.", field="prompt")
            else:
                ids = body
            text = body if isinstance(body, str) else None
            self._add(job, ids, text, images, own_salt or salt, extras, "prompt")
        return job

    def chat(self, chat: Conversation, params: SamplingParams, *, salt: str = "") -> Job:
        job = _new_job(params, self.tokenizer)
        made = self.render(chat, job.params)
        ids, images = self.encode(made.text, made.images, special=False, field="messages")
        self._add(job, ids, made.text, images, salt, made, "messages")
        return job

    def render(self, chat: Conversation, params: SamplingParams | None = None) -> ChatPrompt:
        self.need_tokenizer("messages")
        if self._chat is None:
            raise RequestError(
                "This model has no chat template.",
                field="messages",
                fix="Send a plain prompt, or name a template with --chat-template.",
            )
        return self._chat.prompt(chat, params.structured_outputs if params else None)

    def encode(
        self, text: str, sources: list[Any], *, special: bool, field: str, limit: int | None = None
    ) -> tuple[list[int], Images | None]:
        """Stops counting far beyond `limit` tokens, which is the context's length by default."""
        tokenizer, limit = self.need_tokenizer(field), limit or self.info.max_model_len
        try:
            if not sources:
                return tokenizer.encode(text, special=special, limit=limit), None
            if self._processor is None:
                raise RequestError(self._no_images, field=field)
            tokenizer.check_length(text, limit)
            return self._processor.encode(text, sources, special=special)
        except TextTooLong:
            raise ContextError(
                f"The prompt is longer than the maximum context length of {limit} tokens.",
                field=field,
            ) from None

    def token_ids(self, ids: Any, field: str = "prompt") -> list[int]:
        try:
            return msgspec.convert(ids, self._token_list)
        except msgspec.ValidationError as error:
            fault = error
        try:  # NumPy's and torch's arrays and integers.
            return msgspec.convert([token.item() for token in ids], self._token_list)
        except (AttributeError, TypeError, ValueError, RuntimeError, msgspec.ValidationError):
            raise RequestError(
                f"{field} must be token ids from 0 to {self.info.vocab_size - 1}: {fault}.",
                field=field,
            ) from None

    def _add(
        self,
        job: Job,
        ids: Any,
        text: str | None,
        images: Images | None,
        salt: Any,
        extras: ChatPrompt,
        field: str,
    ) -> None:
        params, rules = job.params, self._rules
        ids = self.token_ids(ids, field)
        max_tokens = self._room(len(ids), params, field)
        if extras.grammar and params.min_tokens:
            raise RequestError(
                "min_tokens cannot be combined with a schema or a grammar, which may end sooner.",
                field="min_tokens",
            )
        if not isinstance(salt, str) or len(salt) > _LONGEST_SALT:
            wanted = f"a string of at most {_LONGEST_SALT:,} characters"
            raise RequestError(f"cache_salt must be {wanted}.", field="cache_salt")
        check_unicode(salt)
        stop_ids = rules.stop_ids(params)
        scored = rules.logprobs(params.prompt_logprobs, "prompt_logprobs")
        job.prompts.append(prompt := Prompt(ids, text))
        job.size += _TOKEN_BYTES * len(ids) + len(extras.grammar or "")
        job.size += sum(len(array.data) for array in images.inputs.values()) if images else 0
        for index in range(params.n):
            request = Request(
                id=next(self._ids),
                prompt=ids,
                max_tokens=max_tokens,
                sampling=rules.sampling(params, index, extras.banned),
                min_tokens=params.min_tokens,
                stop_ids=stop_ids,
                logprobs=rules.logprobs(params.logprobs, "logprobs"),
                prompt_logprobs=None if index else scored,
                grammar=extras.grammar,
                images=images,
                cache_salt=salt,
                adapter=self.adapter,
            )
            detokenizer = self._detokenizer(params, stop_ids, extras.markers)
            parser = extras.parser() if extras.parser and detokenizer else None
            job.choices.append(Choice(job, len(job.choices), prompt, request, detokenizer, parser))
            job.requests.append(request)

    def _room(self, length: int, params: SamplingParams, field: str) -> int:
        """How many tokens may be generated: as asked, or up to the end of the context."""
        if not length:
            raise RequestError("The prompt is empty.", field=field)
        context = self.info.max_model_len
        needed = 0 if params.max_tokens == 0 else max(1, params.min_tokens)
        if length + needed > context:
            raise ContextError(
                f"The prompt has {length} tokens and the output needs at least {needed}, "
                f"but the maximum context length is {context} tokens.",
                field=field,
            )
        room = context - length
        return room if params.max_tokens is None else min(params.max_tokens, room)

    def _detokenizer(
        self, params: SamplingParams, stop_ids: frozenset[int], markers: frozenset[int]
    ) -> Detokenizer | None:
        if params.stop and not params.detokenize:
            raise RequestError("Stop strings need detokenize=True.", field="stop")
        if not params.stop and (self.tokenizer is None or not params.detokenize):
            return None
        pieces = self.need_tokenizer("stop").pieces
        hidden = self._special if params.skip_special_tokens else frozenset()
        if markers:
            hidden -= markers
        if not params.include_stop_str_in_output and not stop_ids <= hidden:
            hidden |= stop_ids
        return Detokenizer(pieces, hidden, params.stop or (), params.include_stop_str_in_output)


class ContextError(RequestError):
    """A prompt does not fit the context. Clients match on this, to shorten their history."""


def _new_job(params: SamplingParams, tokenizer: Tokenizer | None) -> Job:
    if not isinstance(params, SamplingParams):
        raise RequestError(f"Expected SamplingParams; got {reprlib.repr(params)}.")
    params = copy.copy(params)  # The caller may have changed it, and may do so again.
    params.check()
    return Job(params, tokenizer)


def _unpack(prompt: Any) -> tuple[Any, list[Any], Any]:
    """A prompt's text or ids, its images and its cache salt."""
    if not isinstance(prompt, Mapping):
        return prompt, [], ""
    keys = {key for key, value in prompt.items() if value is not None}
    text = prompt.get("prompt")
    if not keys <= _PROMPT_KEYS or not (isinstance(text, str) or "prompt_token_ids" in keys):
        raise RequestError(
            "A prompt's dict takes prompt or prompt_token_ids, and may add multi_modal_data and "
            f"cache_salt; got {reprlib.repr(list(prompt))}.",
            field="prompt",
        )
    media = prompt.get("multi_modal_data") or {}
    if not isinstance(media, Mapping) or media.keys() - {"image"}:
        raise RequestError('multi_modal_data takes only "image".', field="multi_modal_data")
    images = media.get("image", [])
    images = list(images) if isinstance(images, list | tuple) else [images]
    body = prompt["prompt_token_ids"] if "prompt_token_ids" in keys else text
    return body, images, prompt.get("cache_salt") or ""
