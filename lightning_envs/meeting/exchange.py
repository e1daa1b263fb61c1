"""The one conversation that ranks have: each member posts to rank 0, the chair, which answers each.

A post takes the next numbered slot, and the answer comes under that number. No number is used twice, so keys that
survive a restart in torchrun's store are never read as new.
"""

import contextlib
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_envs.deadline import Background, Deadline
from lightning_envs.errors import LaunchError, LaunchTimeout
from lightning_envs.launch import Launch
from lightning_envs.launchers.hostlist import compress_numbers
from lightning_envs.meeting import addresses, progress
from lightning_envs.meeting.store import Line, Unreachable

_LONGEST_ERROR = 4000
# Members are blocked on their answer, so one that takes this long to confirm it is gone.
_RECEIPT_SECONDS = 20.0
# How far a failure may run past the deadline in order to tell the others.
_PARTING_SECONDS = 0.4


@dataclass(frozen=True)
class Post:
    rank: int
    host: str
    data: Any


@dataclass(frozen=True)
class Question:
    """What all ranks are waiting at. Only the chair calls the two functions."""

    topic: str
    data: object
    # From all posts, in rank order, to an answer for each rank.
    answer: Callable[[list[Post]], list[Any]]
    # From the missing ranks and the posts so far, to what is known of where those ranks are.
    locate: Callable[[list[int], list[Post]], str]


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {compress_numbers(ranks)}"


def _message(launch: Launch, **content: object) -> dict[str, object]:
    return {"rank": launch.rank, "size": launch.world_size, "host": socket.gethostname(), **content}


def _describe(error: BaseException) -> str:
    return (str(error) if isinstance(error, LaunchError) else repr(error))[:_LONGEST_ERROR]


class Member:
    def __init__(self, launch: Launch, line: Line) -> None:
        self._launch = launch
        self._line = line
        self._slot = 0

    def ask(self, question: Question, deadline: Deadline) -> Any:
        asking = Background(lambda: self._converse(_message(self._launch, topic=question.topic, data=question.data)))
        try:
            answered = progress.wait(asking, deadline, self._launch, lambda: self._absent_chair(question))
        except BaseException as error:
            self._withdraw(asking, error=_describe(error))
            raise
        if not answered and not self._withdraw(asking, expired=deadline.seconds):
            raise self._unanswered(question, deadline)
        try:
            reply = asking.result()
        except LaunchError:
            raise
        except RuntimeError:
            raise LaunchError(
                f"Rank 0 at {self._place()} ended while rank {self._launch.rank} waited for it at {question.topic}.\n"
                "Its own output has the cause."
            ) from None
        if "error" in reply:
            raise (LaunchTimeout if reply.get("timeout") else LaunchError)(str(reply["error"])[:_LONGEST_ERROR])
        if "answer" not in reply:
            raise self._unanswered(question, deadline)
        return reply["answer"]

    def report_failure(self, error: BaseException, deadline: Deadline) -> None:
        def report() -> None:
            # torchrun's store is there before the chair is, which ignores what was posted before it came.
            if self._launch.agent_store:
                self._converse(_message(self._launch, error=_describe(error)))
            else:
                self._post(self._line, _message(self._launch, error=_describe(error), gone=True))
                self._line.count("posts", 0)

        reporting = Background(report)
        if not reporting.wait(deadline.left):
            self._withdraw(reporting, error=_describe(error))

    def _converse(self, message: dict[str, object]) -> dict[str, Any]:
        reply: Any = {"again": True}
        while "again" in reply:
            self._slot = self._post(self._line, message)
            reply = self._line.wait_for(f"reply/{self._slot}")
            if not isinstance(reply, dict):
                raise LaunchError("Another program wrote into the ranks' store.\nLaunch again with another port.")
        if "answer_at" in reply:
            reply["answer"] = self._line.peek(str(reply["answer_at"]))
        if "receipt" in reply:
            self._line.enlist(str(reply["receipt"]), self._slot)
        return dict(reply)

    @staticmethod
    def _post(line: Line, message: dict[str, object]) -> int:
        slot = line.count("posts")
        line.put(f"post/{slot}", message)
        return slot

    def _withdraw(self, waiting: Background[Any], **reason: object) -> bool:
        """Tell the chair why we leave, and free our thread: one that wakes as Python exits aborts the process."""

        def tell() -> None:
            line = self._line.another()
            self._post(line, _message(self._launch, gone=True, **reason))
            if not waiting.wait(_PARTING_SECONDS):
                line.put(f"reply/{self._slot}", {})
                waiting.wait(_PARTING_SECONDS)

        Background(tell).wait(2 * _PARTING_SECONDS)
        return waiting.wait(0)

    def _absent_chair(self, question: Question) -> str | None:
        looking = Background(lambda: self._line.another().peek("topic"))
        with contextlib.suppress(RuntimeError, Unreachable):
            if looking.wait(_PARTING_SECONDS) and looking.result() == question.topic:
                return None
        return f"rank 0 at {question.topic}"

    def _place(self) -> str:
        return addresses.endpoint(self._line.host, self._line.store.port)

    def _unanswered(self, question: Question, deadline: Deadline) -> LaunchTimeout:
        return LaunchTimeout(
            f"Rank {self._launch.rank} waited {deadline.seconds:g} s for rank 0 to reach {question.topic}: the store "
            f"at {self._place()} is open, but nothing answered.\n"
            "Check that rank 0 runs and gets there too, or raise LIGHTNING_ENVS_TIMEOUT."
        )


class Chair:
    def __init__(self, launch: Launch, line: Line) -> None:
        self._launch = launch
        self._line = line
        self._unread: list[int] = []
        self._waiting: list[int] = []
        self._told = 0
        self._last_slot = 0
        # Set from another thread, to end the wait.
        self.interruption: LaunchError | None = None
        if launch.agent_store:
            self._set_aside_earlier_posts()

    def _set_aside_earlier_posts(self) -> None:
        """They are from a dead attempt or from ranks that came before us. Only the living will post again."""
        settled, self._last_slot = int(self._line.peek("settled") or 0), self._line.count("posts", 0)
        self._line.put_many({f"reply/{slot}": {"again": True} for slot in range(settled + 1, self._last_slot + 1)})
        self._line.put("settled", self._last_slot)

    def ask(self, question: Question, deadline: Deadline) -> Any:
        posts = {0: Post(0, socket.gethostname(), question.data)}
        slots: dict[int, int] = {}
        try:
            self._line.put("topic", question.topic)
            self._collect(question, posts, slots, deadline)
            self._line.put("topic", None)
            answers = question.answer([posts[rank] for rank in sorted(posts)])
        except BaseException as error:
            with contextlib.suppress(RuntimeError):
                self._refuse_waiting(error)
            if isinstance(error, RuntimeError) and not isinstance(error, LaunchError):
                raise LaunchError(f"The store closed while rank 0 waited at {question.topic}: {error}") from error
            raise
        self._waiting.clear()
        replies = self._replies({slot: answers[rank] for slot, rank in slots.items()})
        silent = self._send(replies, Deadline(max(_PARTING_SECONDS, min(deadline.left, _RECEIPT_SECONDS))))
        if silent:
            ranks = [slots[slot] for slot in silent]
            raise LaunchError(
                f"At {question.topic}, {name_ranks(ranks)} on {', '.join(sorted({posts[r].host for r in ranks})[:20])} "
                "reported in and then went missing.\nThe process was probably killed; see its output."
            )
        return answers[0]

    def report_failure(self, error: BaseException, deadline: Deadline) -> None:
        """Answer the ranks that are yet to come with the error."""
        while self._told < self._launch.world_size - 1 and not deadline.passed:
            self._read_posts()
            self._refuse_waiting(error)
            deadline.pause(0.01)

    def _collect(self, question: Question, posts: dict[int, Post], slots: dict[int, int], deadline: Deadline) -> None:
        def absentees() -> str:
            missing = [rank for rank in range(self._launch.world_size) if rank not in posts]
            return f"{name_ranks(missing)} at {question.topic}{question.locate(missing, list(posts.values()))}"

        next_word = progress.INTERVAL_SECONDS
        waited = None
        while True:
            for slot, message in self._read_posts():
                if "expired" in message:
                    waited = message["expired"]
                else:
                    post = self._admit(message, question.topic, posts)
                    posts[post.rank], slots[slot] = post, post.rank
            if self.interruption is not None:
                raise self.interruption
            if waited is None and len(posts) == self._launch.world_size:
                return
            if waited is not None and len(posts) == self._launch.world_size:
                raise LaunchTimeout(
                    f"A rank gave up after {waited} s, before rank 0 reached {question.topic}.\n"
                    "Raise LIGHTNING_ENVS_TIMEOUT."
                )
            if waited is not None or deadline.passed:
                raise LaunchTimeout(
                    f"Missing after {waited or deadline.seconds:g} s: {absentees()}. {len(posts)} of "
                    f"{self._launch.world_size} ranks came.\nLook at the output of the missing ranks, or raise "
                    "LIGHTNING_ENVS_TIMEOUT if they are only slow."
                )
            if deadline.elapsed >= next_word:
                progress.say(deadline, absentees())
                next_word += progress.INTERVAL_SECONDS
            deadline.pause(0.005)

    def _admit(self, message: dict[str, Any], topic: str, posts: dict[int, Post]) -> Post:
        rank, host, size = message["rank"], message["host"], self._launch.world_size
        if "error" in message:
            raise LaunchError(f"Rank {rank} on {host} failed: {message['error']}")
        if message["size"] != size:
            raise LaunchError(
                f"The ranks disagree on the world size: rank 0 on {posts[0].host} has {size}, and rank {rank} on "
                f"{host} has {message['size']}.\nGive every process the same WORLD_SIZE."
            )
        if rank in posts:
            raise LaunchError(
                f"Two processes claim rank {rank}, on {posts[rank].host} and on {host}.\nGive each process its own "
                "RANK, do not export RANK before the launcher runs, and give each job its own MASTER_PORT."
            )
        if message.get("topic") != topic:
            raise LaunchError(
                f"Rank 0 is at {topic}, but rank {rank} is at {message.get('topic')}; each would wait for the other."
                "\nMake the same calls on every rank, in the same order."
            )
        return Post(rank, host, message.get("data"))

    def _read_posts(self) -> list[tuple[int, dict[str, Any]]]:
        last = min(self._line.count("posts", 0), self._last_slot + 2 * self._launch.world_size)
        # A slot is taken a moment before it is filled.
        slots, self._unread = [*self._unread, *range(self._last_slot + 1, last + 1)], []
        self._last_slot = max(last, self._last_slot)
        messages = []
        for slot, message in zip(slots, self._line.peek_many([f"post/{slot}" for slot in slots]), strict=True):
            if message is None:
                self._unread.append(slot)
            elif _is_message(message):
                messages.append((slot, message))
                if not message.get("gone"):
                    self._waiting.append(slot)
                elif "expired" not in message:
                    self._told += 1
        return messages

    def _replies(self, answers: dict[int, Any]) -> dict[int, dict[str, object]]:
        """A long text is stored once, however many ranks get it."""
        places: dict[str, str] = {}
        replies: dict[int, dict[str, object]] = {}
        for slot, answer in answers.items():
            if isinstance(answer, str) and len(answer) > 1000:
                if answer not in places:
                    places[answer] = f"answer/{slot}"
                    self._line.put(places[answer], answer)
                replies[slot] = {"answer_at": places[answer]}
            else:
                replies[slot] = {"answer": answer}
        return replies

    def _refuse_waiting(self, error: BaseException) -> None:
        text = _describe(error)
        if not isinstance(error, LaunchError):
            text = f"Rank 0 on {socket.gethostname()} failed: {text}"
        slots, self._waiting = self._waiting, []
        self._told += len(slots)
        reply: dict[str, object] = {"error": text, "timeout": isinstance(error, LaunchTimeout)}
        self._send(dict.fromkeys(slots, reply), Deadline(_PARTING_SECONDS))

    def _send(self, replies: dict[int, dict[str, object]], deadline: Deadline) -> set[int]:
        """Return the slots that did not confirm. The store may close with this process, so it waits for them."""
        receipt = f"receipt/{secrets.token_hex(8)}"
        self._line.put_many({f"reply/{slot}": {**reply, "receipt": receipt} for slot, reply in replies.items()})
        while (silent := replies.keys() - self._line.enlisted(receipt)) and not deadline.passed:
            deadline.pause(0.005)
        return silent


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("host"), str)
        and isinstance(message.get("size"), int)
        and isinstance(message.get("rank"), int)
        and isinstance(message.get("expired", 0), int | float)
        and 0 <= message["rank"] < message["size"]
    )
