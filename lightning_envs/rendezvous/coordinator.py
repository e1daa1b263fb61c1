"""Rank 0's side of an exchange."""

import contextlib
import secrets
import socket
from collections import Counter
from typing import Any

from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.launch import Launch
from lightning_envs.rendezvous import progress, store
from lightning_envs.rendezvous.exchange import (
    PARTING_SECONDS,
    Post,
    Question,
    describe_error,
    name_ranks,
    out_of_step,
    rank_failed,
)
from lightning_envs.rendezvous.store import StoreClient

# Participants are blocked on their answer, so one that takes this long to confirm it is gone.
_RECEIPT_SECONDS = 20.0
_LONG_ANSWER = 1000


class Coordinator:
    def __init__(self, launch: Launch, client: StoreClient) -> None:
        self._launch = launch
        self._client = client
        self._unread: list[int] = []
        # By slot: the ranks that wait for its reply.
        self._waiting: dict[int, list[int]] = {}
        # The keys of the last exchange.
        self._spent: list[str] = []
        self._told = 0
        self._last_slot = 0
        # Set from another thread, to end the wait.
        self.interruption: LaunchError | None = None
        if launch.agent_store:
            self._set_aside_earlier_posts()

    def _set_aside_earlier_posts(self) -> None:
        """They are from a dead attempt or from ranks that came before us. Only the living will post again."""
        settled, self._last_slot = int(self._client.peek("settled") or 0), self._client.count("posts", 0)
        self._client.put_many({f"reply/{slot}": {"again": True} for slot in range(settled + 1, self._last_slot + 1)})
        self._client.put("settled", self._last_slot)

    def ask(self, question: Question, deadline: Deadline) -> Any:
        posts = {0: Post(0, socket.gethostname(), question.data)}
        try:
            self._client.put("topic", question.topic)
            self._client.delete(*self._spent)
            self._spent = []
            self._collect(question, posts, deadline)
            self._client.put("topic", None)
            answers = question.answer([posts[rank] for rank in sorted(posts)])
        except BaseException as error:
            with contextlib.suppress(RuntimeError):
                self._refuse_waiting(error)
            if isinstance(error, RuntimeError) and not isinstance(error, LaunchError):
                raise LaunchError(f"The store closed while rank 0 waited at {question.topic}: {error}") from error
            raise
        patience = Deadline(max(PARTING_SECONDS, min(deadline.left, _RECEIPT_SECONDS)))
        each = self._pack(answers)
        replies = {slot: {"each": [each[rank] for rank in ranks]} for slot, ranks in self._waiting.items()}
        if ranks := self._send(replies, patience):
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

    def _collect(self, question: Question, posts: dict[int, Post], deadline: Deadline) -> None:
        def absentees() -> str:
            missing = [rank for rank in range(self._launch.world_size) if rank not in posts]
            return f"{name_ranks(missing)} at {question.topic}{question.locate(missing, list(posts.values()))}"

        next_word = progress.INTERVAL_SECONDS
        waited = None
        while True:
            for message in self._read_posts():
                if "expired" in message:
                    waited = message["expired"]
                else:
                    post = self._admit(message, question.topic, posts)
                    posts[post.rank] = post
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
            self._pause(deadline, missing=self._launch.world_size - len(posts))

    def _pause(self, deadline: Deadline, missing: int) -> None:
        """While many ranks are missing, the last is not about to come. A look costs more in a large job."""
        deadline.pause(min(max(0.005, self._launch.world_size / 200_000, missing / 10_000), 0.05))

    def _admit(self, message: dict[str, Any], topic: str, posts: dict[int, Post]) -> Post:
        rank, host, size = message["rank"], message["host"], self._launch.world_size
        if "error" in message:
            raise LaunchError(rank_failed(rank, host, message["error"]))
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
        # Calls of one function sort out their arguments themselves.
        if str(message.get("topic")).partition("(")[0] != topic.partition("(")[0]:
            raise out_of_step(topic, rank, message.get("topic"))
        return Post(rank, host, message.get("data"))

    def _read_posts(self) -> list[dict[str, Any]]:
        last = min(self._client.count("posts", 0), self._last_slot + 2 * self._launch.world_size)
        # A slot is taken a moment before it is filled.
        slots, self._unread = [*self._unread, *range(self._last_slot + 1, last + 1)], []
        self._last_slot = max(last, self._last_slot)
        messages = []
        for slot, post in zip(slots, self._client.peek_many([f"post/{slot}" for slot in slots]), strict=True):
            if post is None:
                self._unread.append(slot)
            elif isinstance(post, list) and post and all(map(_is_message, post)):
                messages += post
                if not post[0].get("gone"):
                    self._waiting[slot] = [message["rank"] for message in post]
                elif "expired" not in post[0]:
                    self._told += 1
        return messages

    def _pack(self, answers: list[Any]) -> list[dict[str, object]]:
        """A long answer is stored once, however many ranks get it."""
        takers, places = Counter(map(id, answers[1:])), {}
        for identity, answer in {id(each): each for each in answers if takers[id(each)] > 1}.items():
            if len(store.encode(answer)) > _LONG_ANSWER:
                places[identity] = key = f"answer/{secrets.token_hex(8)}"
                self._client.put(key, answer)
                self._spent.append(key)
        return [{"answer_at": places[id(each)]} if id(each) in places else {"answer": each} for each in answers]

    def _refuse_waiting(self, error: BaseException) -> None:
        text = describe_error(error)
        if not isinstance(error, LaunchError):
            text = rank_failed(0, socket.gethostname(), text)
        self._told += sum(map(len, self._waiting.values()))
        reply = {"error": text, "timeout": isinstance(error, LaunchTimeout)}
        self._send(dict.fromkeys(self._waiting, reply), Deadline(PARTING_SECONDS))

    def _send(self, replies: dict[int, dict[str, Any]], deadline: Deadline) -> list[int]:
        """Return the ranks that did not confirm. The store may close with this process, so it waits for them."""
        waiting, self._waiting = [rank for ranks in self._waiting.values() for rank in ranks], {}
        receipt = f"receipt/{secrets.token_hex(8)}"
        self._spent.append(receipt)
        self._client.put_many({f"reply/{slot}": {**reply, "receipt": receipt} for slot, reply in replies.items()})
        while (missing := len(waiting) - self._client.count_enlisted(receipt)) > 0:
            if deadline.passed:
                return sorted(set(waiting) - set(self._client.enlisted(receipt)))
            self._pause(deadline, missing)
        return []


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("host"), str)
        and isinstance(message.get("size"), int)
        and isinstance(message.get("rank"), int)
        and isinstance(message.get("expired", 0), int | float)
        and 0 <= message["rank"] < message["size"]
    )
