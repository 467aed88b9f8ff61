from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st

from stages.messages import PAGE_TOKENS, Capacity, Sample, Sampling, Verdict
from strata.driver.pages import PageAllocator, pages_for
from strata.driver.protocol import Job
from strata.driver.scheduler import Scheduler


def next_token(history):
    return hash(tuple(history)) % 50


def alone(job, context):
    """The reply and its finish, with no scheduler."""
    reply = []
    while len(reply) < job.max_tokens and len(job.prompt) + len(reply) < context:
        reply.append(next_token(job.prompt + reply))
        if reply[-1] in job.stop_tokens:
            return reply, "stop"
    return reply, "length"


class FakeStages:
    """Keeps tokens where real stages keep KV, so a page that is given twice changes the reply."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.cells = [None] * (capacity.pages * PAGE_TOKENS)
        self.rows = {}  # for each slot, the cell of each position

    def run(self, window):
        assert 0 < window.rows <= self.capacity.window_rows
        assert len({segment.slot for segment in window.segments}) == len(window.segments)
        return Verdict(window.serial, [self._run(segment) for segment in window.segments], [])

    def _run(self, segment):
        assert (segment.admission is not None) == (segment.start == 0)
        assert segment.tokens and segment.settled == segment.end <= self.capacity.context_tokens
        first_page = segment.start // PAGE_TOKENS
        assert len(segment.pages) == pages_for(segment.end) - first_page
        if segment.admission:
            self.rows[segment.slot] = []
        rows = self.rows[segment.slot]
        assert len(rows) == segment.start
        for position, token in enumerate(segment.tokens, segment.start):
            page, offset = divmod(position, PAGE_TOKENS)
            rows.append(segment.pages[page - first_page] * PAGE_TOKENS + offset)
            self.cells[rows[-1]] = token
        return [Sample(next_token(self.cells[cell] for cell in rows))] * segment.outputs


def make(slots=1, context=256, rows=8, **options):
    pages = slots * pages_for(context)
    capacity = Capacity(slots=slots, pages=pages, context_tokens=context, window_rows=rows)
    return Scheduler(capacity, **options), FakeStages(capacity)


def job(id, prompt_tokens, max_tokens=4, **fields):
    prompt = list(range(id, id + prompt_tokens))
    return Job(id=id, prompt=prompt, max_tokens=max_tokens, sampling=Sampling(seed=id), **fields)


def drain(scheduler, stages):
    windows, outputs = [], []
    while window := scheduler.schedule():
        windows.append(window)
        outputs += scheduler.apply(stages.run(window))
    return windows, outputs


def test_a_prompt_goes_in_chunks_and_only_the_last_is_sampled():
    scheduler, stages = make()
    scheduler.add(job(7, 17, max_tokens=2))
    windows, outputs = drain(scheduler, stages)
    segments = [window.segments[0] for window in windows]
    shapes = [(segment.start, segment.end, segment.outputs) for segment in segments]
    assert shapes == [(0, 8, 0), (8, 16, 0), (16, 17, 1), (17, 18, 1)]
    assert (segments[0].admission.sampling.seed, segments[0].admission.prompt_tokens) == (7, 17)
    assert [output.finish for output in outputs] == [None, "length"]


def test_jobs_wait_in_order_and_one_window_is_in_flight():
    scheduler, stages = make()
    for id in (5, 3, 9):
        scheduler.add(job(id, 20, max_tokens=2))
    first = scheduler.schedule()
    assert scheduler.schedule() is None
    assert scheduler.describe()["waiting"] == 2
    scheduler.apply(stages.run(first))
    assert [output.id for output in drain(scheduler, stages)[1]] == [5, 5, 3, 3, 9, 9]


def test_times_leave_out_the_wait_in_the_queue():
    now = 0
    scheduler, stages = make(clock=lambda: now)
    scheduler.add(job(1, 1, max_tokens=5))
    scheduler.add(job(2, 20, max_tokens=3))
    outputs = []
    while window := scheduler.schedule():
        now += 1
        outputs += scheduler.apply(stages.run(window))
    times = [(out.prompt_seconds, out.decode_seconds) for out in outputs if out.id == 2]
    assert times == [(3, 0), (3, 1), (3, 2)]


def test_a_long_prompt_takes_only_the_rows_that_others_leave():
    scheduler, _ = make(slots=2)
    scheduler.add(job(1, 100))
    scheduler.add(job(2, 1))
    assert [(s.slot, len(s.tokens)) for s in scheduler.schedule().segments] == [(1, 1), (0, 7)]


def test_the_lowest_pages_are_reused_first():
    allocator = PageAllocator(5)
    assert allocator.take(3) == [0, 1, 2]
    allocator.give_back([2, 0])
    assert (allocator.take(3), allocator.free_pages) == ([0, 2, 3], 1)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.integers(1, 3), st.integers(2, 200), st.integers(1, 100), st.randoms(use_true_random=False)
)
def test_replies_do_not_depend_on_arrivals_or_cancellations(slots, context, rows, random):
    """Jobs come and are cancelled at any moment: queued, in the prompt, decoding or finished."""
    scheduler, stages = make(slots, context, rows, clock=count().__next__)
    idle = scheduler.describe()
    jobs, heard, cancelled = [], [], set()

    def disturb():
        if random.random() < 0.2:
            stops = frozenset(random.sample(range(50), random.randint(0, 3)))
            size, limit = random.randint(1, context - 1), random.choice([1, 5, 70, 32_000])
            jobs.append(job(len(jobs), size, limit, stop_tokens=stops))
            scheduler.add(jobs[-1])
        if jobs and random.random() < 0.1:
            cancelled.add(id := random.choice(jobs).id)
            scheduler.cancel(id)

    for _ in range(40):
        window = scheduler.schedule()
        disturb()
        if window:
            outputs = scheduler.apply(stages.run(window))
            assert not cancelled & {output.id for output in outputs}
            heard += outputs
    heard += drain(scheduler, stages)[1]

    for each in jobs:
        own = [output for output in heard if output.id == each.id]
        tokens = [sample.token for output in own for sample in output.samples]
        reply, finish = alone(each, context)
        assert tokens == reply[: len(tokens)]
        if each.id not in cancelled:
            assert [output.finish for output in own] == [None] * (len(reply) - 1) + [finish]
    assert scheduler.describe() == idle
