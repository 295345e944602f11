import signal

import pytest

import straightflow as sf
from straightflow.runs import runner


@pytest.fixture
def train_until_interrupt(monkeypatch):
    """Return a function that starts a run, and sends SIGINT when the loop reports ``step``."""

    def run_until_step(step, source, run=sf.train, **settings):
        def fit(*args, original_fit=runner.fit, **kwargs):
            for progress in original_fit(*args, **kwargs):
                if progress.step == step:
                    signal.raise_signal(signal.SIGINT)
                yield progress

        with monkeypatch.context() as patch:
            patch.setattr(runner, "fit", fit)
            with pytest.raises(KeyboardInterrupt):
                run(source, **settings)

    # A shell starts its background jobs with SIGINT ignored.
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run_until_step
    signal.signal(signal.SIGINT, inherited_handler)
