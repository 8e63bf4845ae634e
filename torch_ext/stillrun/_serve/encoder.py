"""Runs an embedder or a reranker on the texts of all waiting requests together."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from torch import Tensor

from stillrun import _C
from stillrun._model import Model
from stillrun._serve.texts import Texts, TokenFields

# A batch is full with so many texts, or so many positions, its padding among them.
MOST_TEXTS, MOST_POSITIONS = 32, 8192

LENGTH_UNIT = 16


@dataclass(eq=False)
class Job:
    """The texts of one request."""

    rows: Sequence[TokenFields]
    done: "asyncio.Future[None]"
    pending: list[int]  # The longest is last.
    results: dict[int, Tensor] = field(default_factory=dict)


class Encoder:
    """One batch runs at a time, on a thread. The requests take turns to fill the next, so none stalls the others."""

    def __init__(self, model: Model, texts: Texts) -> None:
        self.model, self.texts = model, texts
        self.jobs: deque[Job] = deque()
        self.worker: asyncio.Task[None] | None = None
        self.thread = ThreadPoolExecutor(1)
        self.batches = 0
        _C.end_workers()  # They would slow down those of that thread.

    async def encode(self, rows: Sequence[TokenFields]) -> list[Tensor]:
        """Gives a result for each. Cancelling it drops those that have not run."""
        order = sorted(range(len(rows)), key=lambda index: len(rows[index][0]))
        self.jobs.append(job := Job(rows, asyncio.get_running_loop().create_future(), order))
        if not self.worker or self.worker.done():
            self.worker = asyncio.create_task(self.work())
        await job.done
        return [job.results[index] for index in range(len(rows))]

    def next_batch(self) -> list[tuple[Job, int]]:
        batch: list[tuple[Job, int]] = []
        longest = 0
        while self.jobs and len(batch) < MOST_TEXTS:
            job = self.jobs[0]
            if job.done.done() or not job.pending:
                self.jobs.popleft()
                continue
            longest = max(longest, len(job.rows[job.pending[-1]][0]))
            if batch and (len(batch) + 1) * longest > MOST_POSITIONS:
                break
            batch.append((job, job.pending.pop()))
            self.jobs.rotate(-1)
        return batch

    async def work(self) -> None:
        while batch := self.next_batch():
            await self.run(batch)

    async def run(self, batch: list[tuple[Job, int]]) -> None:
        """If it fails, each request's texts run apart, so that only the one at fault gets the error."""
        jobs, rows = list(dict.fromkeys(job for job, _ in batch)), [job.rows[index] for job, index in batch]
        self.batches += 1
        try:
            results = await asyncio.get_running_loop().run_in_executor(
                self.thread, lambda: self.model(*self.texts.padded(rows, LENGTH_UNIT))
            )
        except Exception as error:
            for job in jobs:
                if len(jobs) > 1:
                    await self.run([item for item in batch if item[0] is job])
                elif not job.done.done():
                    job.done.set_exception(error)
            return
        for (job, index), result in zip(batch, results, strict=True):
            job.results[index] = result
            if len(job.results) == len(job.rows) and not job.done.done():
                job.done.set_result(None)
