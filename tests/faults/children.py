"""Child processes that are forked, so that they start in a millisecond with their imports done."""

import os
import pickle
import signal
import traceback
import warnings


class Child:
    """Runs ``work(*arguments)``. It is ended after `seconds`, so a hang fails the test."""

    def __init__(self, work, *arguments, seconds=120):
        self._answer, answer = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About other tests' idle threads.
            self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                try:
                    outcome = True, work(*arguments)
                except BaseException:
                    outcome = False, traceback.format_exc()
                with open(answer, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(answer)

    def wait(self):
        """The signal that ended it, or None; in that case `value` is set."""
        with open(self._answer, "rb") as pipe:
            answer = pipe.read()
        status = os.waitpid(self.pid, 0)[1]
        if os.WIFSIGNALED(status):
            return signal.Signals(os.WTERMSIG(status))
        passed, self.value = pickle.loads(answer)
        assert passed, self.value
        return None

    def result(self):
        assert (ended := self.wait()) is None, f"ended by {ended.name}"
        return self.value

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        return self.wait()


def in_child(work, *arguments, **options):
    return Child(work, *arguments, **options).result()
