"""Hands each step's output to the choices that it belongs to."""

import time

from fleetwing.api.job import Choice, Job
from fleetwing.api.tally import Tally
from fleetwing.core.errors import EngineError, FleetwingError, RequestError
from fleetwing.core.output import StepOutput
from fleetwing.core.request import Request


class Router:
    def __init__(self) -> None:
        self.open: dict[int, Choice] = {}  # By request id.
        self.size = 0  # Of the unfinished jobs together.
        self.tally = Tally()

    def admit(self, job: Job) -> list[Request]:
        """Follow a job, and return the requests to give the engine."""
        job.submitted_at, job.unfinished = time.monotonic(), len(job.choices)
        self.size += job.size
        for choice in job.choices:
            self.open[choice.id] = choice
        requests, job.requests = job.requests, []
        return requests

    def route(self, step: StepOutput) -> list[int]:
        """Returns the requests that reached a stop string, which the engine must abort."""
        now, tally, find = time.monotonic(), self.tally, self.open.get
        for request_id, cached in step.started.items():
            if (choice := find(request_id)) and not choice.started_at:
                choice.started_at = now
                tally.queue_time.observe(now - choice.job.submitted_at)
                if choice.first:
                    choice.prompt.cached = cached
                    tally.prompt_tokens += choice.prompt.length
        for request_id, entries in step.prompt_logprobs.items():
            if choice := find(request_id):
                choice.prompt.logprobs += entries
        for request_id, entries in step.logprobs.items():
            if choice := find(request_id):
                choice.logprobs += entries

        eager: list[Choice] = []
        gaps: dict[float, int] = {}  # Most requests had their last token in the same step.
        for request_id, token in zip(step.ids, step.tokens, strict=True):
            if (choice := find(request_id)) is None:
                continue
            choice.tokens.append(token)
            tally.generation_tokens += 1
            if (before := choice.last_token_at) is now:
                continue  # An accepted draft, which took no time of its own.
            if before:
                gaps[before] = gaps.get(before, 0) + 1
            else:
                choice.first_token_at = now
                tally.first_token.observe(now - choice.job.submitted_at)
            choice.last_token_at = now
            if choice.eager:
                eager.append(choice)
        for before, count in gaps.items():
            tally.token_gap.observe(now - before, count)

        stopped = []
        for choice in eager:
            if choice.job.params.stop and not choice.finish_reason and choice.reached_stop_string():
                stopped.append(choice.id)
                self._finish(choice, "stop")
            elif choice.job.streamed:
                choice.job.wake()
        for request_id, finish in step.finished.items():
            if (choice := find(request_id)) is None:
                continue
            error = None
            if finish.reason == "error":
                error = (RequestError if finish.bad_request else EngineError)(finish.message)
            elif finish.reason == "stop" and choice.tokens:
                named = choice.tokens[-1] in (choice.job.params.stop_token_ids or ())
                choice.stop_reason = choice.tokens[-1] if named else None
            self._finish(choice, finish.reason, error)
        return stopped

    def drop(self, job: Job, error: FleetwingError | None = None) -> list[int]:
        """End what is left of a job, and return the requests that the engine must abort."""
        left = [choice for choice in job.choices if choice.id in self.open]
        for choice in left:
            self._finish(choice, "error" if error else "abort", error)
        return [choice.id for choice in left]

    def drop_all(self, error: FleetwingError | None = None) -> list[int]:
        jobs = {id(choice.job): choice.job for choice in self.open.values()}
        return [request_id for job in jobs.values() for request_id in self.drop(job, error)]

    def _finish(self, choice: Choice, reason: str, error: FleetwingError | None = None) -> None:
        del self.open[choice.id]
        job, tally, count = choice.job, self.tally, len(choice.tokens)
        choice.finish_reason, choice.error = reason, error
        job.error = job.error or error
        job.unfinished -= 1
        self.size -= 0 if job.unfinished else job.size
        tally.finished[reason] += 1
        if reason in ("stop", "length"):
            tally.total_time.observe(time.monotonic() - job.submitted_at)
            tally.prompt_size.observe(choice.prompt.length)
            tally.output_size.observe(count)
            if count > 1:
                tally.per_token.observe(
                    (choice.last_token_at - choice.first_token_at) / (count - 1)
                )
        if job.streamed or error or not job.unfinished:
            job.wake()
