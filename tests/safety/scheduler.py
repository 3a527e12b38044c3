"""Running real code one step at a time, in a chosen order.

Each actor is a thread that stops before every step, and only one runs at a time. `explore` tries
every order of the steps but for those that differ only in steps that commute (dynamic
partial-order reduction with sleep sets).
"""

import math
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

_SECONDS_BEFORE_DEADLOCK = 120
_here = threading.local()


class Killed(BaseException):
    """Raised at every step of a dead actor, so that its cleanup code can touch nothing."""


class Step(NamedTuple):
    """One call. It concerns the keys that start with one of `prefixes`."""

    name: str
    prefixes: tuple[str, ...] = ()
    writes: bool = False

    def conflicts(self, other):
        return (self.writes or other.writes) and any(
            mine.startswith(theirs) or theirs.startswith(mine)
            for mine in self.prefixes
            for theirs in other.prefixes
        )


def current_actor():
    return getattr(_here, "actor", None)


class Actor:
    def __init__(self, name, work):
        self.name = name
        self.next = self.last = self.error = None
        self.steps = 0
        self.dead = self.waiting = self.inside_step = False
        self._go, self._stopped = threading.Lock(), threading.Lock()
        self._go.acquire()
        self._stopped.acquire()
        threading.Thread(target=self._live, args=(work,), daemon=True).start()
        self._await_stop()

    def _live(self, work):
        _here.actor = self
        try:
            work()
        except Killed:
            pass
        except BaseException as error:
            self.error = error
        self.next = None
        self._stopped.release()

    def before(self, step):
        """On the actor's own thread: stop until it is this step's turn."""
        if not self.dead:
            self.next = step
            self._stopped.release()
            self._go.acquire()
        if self.dead:
            raise Killed

    def advance(self):
        self.last = self.next
        self.steps += 1
        self._go.release()
        self._await_stop()

    def kill(self):
        if self.next:
            self.dead = True
            self._go.release()
            self._await_stop()

    def _await_stop(self):
        assert self._stopped.acquire(timeout=_SECONDS_BEFORE_DEADLOCK), "an actor hangs"


class Play:
    """One run of some actors. `after_step` is called with each step once it is done."""

    def __init__(self, works, after_step):
        self.actors = {name: Actor(name, work) for name, work in works.items()}
        self.trace = []
        self._after_step = after_step

    def ready(self):
        return [name for name, actor in self.actors.items() if actor.next and not actor.waiting]

    def advance(self, name):
        actor = self.actors[name]
        step = actor.next
        self.trace.append((name, step))
        actor.advance()
        # Polling again is pointless until someone changes what the last poll looked at.
        for other in self.actors.values():
            if other is not actor and other.waiting and step.conflicts(other.last):
                other.waiting = False
        if actor.error:
            raise actor.error
        self._after_step(step)

    def run(self, name, steps=math.inf):
        """Advance one actor until it has made so many steps, has ended or must wait."""
        while name in self.ready() and self.actors[name].steps < steps:
            self.advance(name)

    def run_all(self, *names):
        """Let each go as far as it can, in turn, until all have ended."""
        while self.unfinished():
            assert self.ready(), "deadlock"
            for name in names:
                self.run(name)

    def kill(self, name):
        self.trace.append((name, Step("is killed")))
        self.actors[name].kill()
        self.wake()

    def wake(self):
        for actor in self.actors.values():
            actor.waiting = False

    def unfinished(self):
        return [name for name, actor in self.actors.items() if actor.next]

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        for actor in self.actors.values():
            actor.kill()
        if error:
            steps = (f"{name}: {step.name} {' '.join(step.prefixes)}" for name, step in self.trace)
            error.add_note("\n".join(["The order was:", *steps]))


@dataclass
class _Choice:
    """A point in a run. Actors that are `covered` need not go next: another run has that order."""

    ready: list[str]
    covered: set[str]
    chosen: str
    to_try: set[str] = field(default_factory=set)


def explore(start, finish):
    """Give `finish` a finished `Play` from `start()` for each order, and count the orders."""
    path, orders = [], 0
    while True:
        with start() as play:
            if _follow_and_extend(play, path):
                assert not play.unfinished(), "deadlock"
                finish(play)
                orders += 1
        while path:
            last = path[-1]
            last.covered.add(last.chosen)
            if untried := last.to_try - last.covered:
                last.chosen = min(untried)
                break
            path.pop()
        else:
            return orders


def _follow_and_extend(play, path):
    """Replay `path`, then go on to the end. False if only covered orders are left."""
    covered = set()
    while ready := play.ready():
        depth = len(play.trace)
        if depth == len(path):
            _note_races(play, path)
            if not (free := [name for name in ready if name not in covered]):
                return False
            path.append(_Choice(ready, covered, free[0]))
        choice = path[depth]
        assert choice.ready == ready, "the run is not deterministic"
        step = play.actors[choice.chosen].next
        covered = {name for name in choice.covered if not play.actors[name].next.conflicts(step)}
        play.advance(choice.chosen)
    return True


def _note_races(play, path):
    """Where a coming step conflicts with a past one, plan to let the others go first there."""
    for name in play.unfinished():
        coming = play.actors[name].next
        for (other, step), choice in zip(play.trace, path, strict=True):
            if other != name and step.conflicts(coming):
                choice.to_try.update(choice.ready)


def explore_pauses(start, names, finish, *, twice=False, ignoring=()):
    """`explore` for two actors with too many orders: only those with one pause, or two.

    One actor pauses, and the other runs as far as it can. With `twice` that one pauses as well, and
    the first goes on to its end. Pauses that differ only in steps that commute count as one, as do
    those that differ only in keys under `ignoring`.
    """

    def next_pause(steps, at, others):
        """How many of `steps` are done once one more that matters to `others` is."""
        for count, step in enumerate(steps[at:], at + 1):
            ignored = all(prefix.startswith(ignoring) for prefix in step.prefixes)
            if not ignored and any(map(step.conflicts, others)):
                return count
        return None

    def steps_of(name, trace):
        return [step for actor, step in trace if actor == name]

    orders = 0
    for first, second in (names, names[::-1]):
        pause = 0
        while pause is not None:
            later, seen = (0 if twice else math.inf), set()
            while later is not None:
                with start() as play:
                    play.run(first, pause)
                    play.run(second, later)
                    resumed = len(play.trace)
                    play.run_all(first, second)
                    finish(play)
                orders += 1
                seen.update(steps := steps_of(second, play.trace))
                rest = steps_of(first, play.trace[resumed:])
                later = next_pause(steps, later, rest) if twice else None
            pause = next_pause(steps_of(first, play.trace), pause, seen)
    return orders
