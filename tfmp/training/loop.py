"""The one training loop: it decides when to log, evaluate, save and stop."""

import threading
from contextlib import ExitStack, closing

from tfmp.data.prefetch import Prefetcher
from tfmp.errors import OutOfMemoryError
from tfmp.logs import log
from tfmp.training.session import Session

_STAGED_BATCHES = 32
_AGREE_EVERY = 10  # steps between asking the other hosts, not the devices, about signals


def run_loop(session: Session, stop: threading.Event, profile_steps: range | None = None) -> None:
    train, is_alone = session.config.train, session.process_group.size == 1
    profile_steps = _steps_that_will_run(profile_steps, session.step, train.max_steps) if profile_steps else None
    with closing(Prefetcher(session.batches(), _STAGED_BATCHES)) as batches, ExitStack() as profiling, closing(session):
        if session.progress.is_evaluation_due and (_evaluate_or_save(session, stop) or session.reason_to_stop()):
            session.save()
        while not session.reason_to_stop():
            staged, starved_seconds = session.take(batches)
            assert staged is not None
            if profile_steps and session.step + 1 == profile_steps.start:
                profiling.enter_context(session.profiling())
            session.run_step(staged, starved_seconds)
            step, is_stopping, is_last = session.step, stop.is_set(), session.reason_to_stop()
            if not is_alone:
                is_stopping = step % _AGREE_EVERY == 0 and any(session.process_group.gather(is_stopping))
            if profile_steps and step == profile_steps[-1]:
                profiling.close()

            if step % train.log_every == 0 or is_last or is_stopping:
                session.log_window()
            is_best = False
            if session.evaluates and (step % train.eval_every == 0 or is_last):
                is_best = _evaluate_or_save(session, stop)
            if step % train.save_every == 0 or is_best or is_stopping or session.reason_to_stop():
                session.save()
            if is_stopping and not session.reason_to_stop():
                log.info(f"Stopping at step {step:,} on a signal; saving")
                session.writer.wait()
                raise session.stopped()
        if profile_steps and session.step < profile_steps.start:
            log.warning(f"--profile_steps saved no trace, as the run ended at step {session.step:,}.")


def _steps_that_will_run(asked: range, done: int, last: int) -> range:
    steps = range(max(asked.start, done + 1), min(asked.stop, last + 1))
    if steps != asked:
        outcome = f"the trace has steps {steps[0]:,} to {steps[-1]:,}" if steps else "there will be no trace"
        log.warning(
            f"--profile_steps is {asked[0]}:{asked[-1]}, and this runs steps {done + 1:,} to {last:,}, so {outcome}."
        )
    return steps


def _evaluate_or_save(session: Session, stop: threading.Event) -> bool:
    """An evaluation that runs out of memory must not cost the steps since the last checkpoint."""
    try:
        return session.evaluate(stop)
    except OutOfMemoryError:
        session.progress.is_evaluation_due = False  # or a restart would fail here again before it trained
        session.save_on_chief()
        raise
