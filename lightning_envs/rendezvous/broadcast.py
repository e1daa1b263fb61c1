"""Give all ranks the value that one of them made. Threads may call for different values, in any order."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.rendezvous.exchange import Post, out_of_step

if TYPE_CHECKING:
    from lightning_envs.rendezvous.rendezvous import Rendezvous


class Broadcasts:
    def __init__(self) -> None:
        self._turn = threading.Condition()
        # The calls that are ready to be exchanged, and the one that all ranks have agreed to take next.
        self._ready: dict[str, None] = {}
        self._next: str | None = None
        self._thread = threading.local()
        self._locks: dict[str, threading.RLock] = {}

    def lock_for(self, topic: str) -> "threading.RLock":
        """Two threads that ask for one value make one call."""
        return self._locks.setdefault(topic, threading.RLock())

    def check_not_making(self, topic: str) -> None:
        if making := getattr(self._thread, "making", None):
            raise LaunchError(
                f"{topic} was called inside the `make` of {making}, which only one rank runs.\nCall it beforehand."
            )

    def offer(self, topic: str, make: Callable[[], str]) -> tuple[dict[str, str], BaseException | None]:
        """Return what to tell the others, and what `make` raised."""
        self._thread.making = topic
        try:
            return {"value": make()}, None
        except BaseException as error:
            return {"failure": f"{type(error).__name__}: {error}"[:2000]}, error
        finally:
            self._thread.making = None

    def exchange(self, rendezvous: "Rendezvous", topic: str, offer: dict[str, Any], deadline: Deadline) -> str:
        """Each rank names the `group` whose value it wants, and one of each group has a `value` or a `failure`."""
        is_threaded = threading.current_thread() is not threading.main_thread()
        self._ready[topic] = None
        try:
            while not isinstance(answer := self._ask(rendezvous, topic, offer, is_threaded, deadline), str):
                if "failure" in answer:
                    raise LaunchError(
                        f"{topic} failed on rank {answer['rank']} ({answer['host']}): {answer['failure']}"
                    )
                if deadline.passed:
                    raise LaunchTimeout(
                        f"Not every rank called {topic} within {deadline.seconds:g} s.\nMake the same calls on all."
                    )
                deadline.pause(0.05)
        finally:
            self._ready.pop(topic, None)
        return answer

    def _ask(
        self, rendezvous: "Rendezvous", topic: str, offer: dict[str, Any], is_threaded: bool, deadline: Deadline
    ) -> Any:
        with self._turn:
            if not self._turn.wait_for(lambda: self._next == topic or self._next not in self._ready, deadline.left):
                return {}
            post = {**offer, "topic": topic, "ready": list(self._ready), "threaded": is_threaded}
            self._next = None
            try:
                answer = rendezvous.ask(topic, post, _distribute, deadline)
                self._next = None if isinstance(answer, str) else answer.get("next")
                if isinstance(answer, str):
                    del self._ready[topic]
            finally:
                self._turn.notify_all()
        return answer


def _distribute(posts: list[Post]) -> list[object]:
    first = posts[0].data
    if (other := next((post for post in posts if post.data["topic"] != first["topic"]), None)) is not None:
        if not any(post.data["threaded"] or len(post.data["ready"]) > 1 for post in posts):
            raise out_of_step(first["topic"], other.rank, other.data["topic"])
        common = (topic for topic in first["ready"] if all(topic in post.data["ready"] for post in posts))
        return [{"next": next(common, None)}] * len(posts)
    for post in posts:
        if "failure" in post.data:
            return [{"rank": post.rank, "host": post.host, "failure": post.data["failure"]}] * len(posts)
    made = {post.data["group"]: post.data["value"] for post in posts if "value" in post.data}
    return [made[post.data["group"]] for post in posts]
