"""The side of an exchange that every rank but rank 0 takes."""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_envs.core.deadline import Background, Deadline, Pending
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.launch import Launch
from lightning_envs.rendezvous import addresses, gathering, progress, store
from lightning_envs.rendezvous.exchange import LONGEST_ERROR, PARTING_SECONDS, Question, describe_error, rank_failed
from lightning_envs.rendezvous.gathering import Channel, Delegate
from lightning_envs.rendezvous.store import StoreClient, Unreachable


@dataclass(frozen=True)
class _FromDelegate:
    """A follower's reply. Unlike a call into torch, the wait for it needs no thread."""

    delegate: Channel

    def wait(self, seconds: float) -> bool:
        return self.delegate.wait(seconds)

    def result(self) -> dict[str, Any]:
        with contextlib.closing(self.delegate):
            return reply if isinstance(reply := self.delegate.receive(0), dict) else {"deserted": True}


class Participant:
    def __init__(
        self,
        launch: Launch,
        client: StoreClient,
        gather: Callable[[Deadline], Delegate | Channel] = lambda _: Delegate(),
    ) -> None:
        self._launch = launch
        self._client = client
        self._gather = gather
        self._slot = 0
        self._has_withdrawn = False
        # The keys of the last exchange.
        self._spent: list[str] = []

    def ask(self, question: Question, deadline: Deadline) -> Any:
        asking = None
        try:
            asking = self._begin(question, deadline)
            answered = progress.wait(asking, deadline, self._launch, lambda: self._absent_coordinator(question))
        except BaseException as error:
            self._withdraw(asking, error=describe_error(error))
            raise
        if not answered and not self._withdraw(asking, expired=deadline.seconds):
            raise self._unanswered(question, deadline)
        # A delegate that leaves after our deadline has only run out of time too.
        if "deserted" in (reply := asking.result()) and answered:
            cause = (
                f"Another rank on {socket.gethostname()} left while rank {self._launch.rank} waited with it at "
                f"{question.topic}.\nIts own output has the cause."
            )
            self._withdraw(None, error=cause)
            raise LaunchError(cause)
        if "ended" in reply:
            raise LaunchError(
                f"Rank 0 at {self._place()} ended while rank {self._launch.rank} waited for it at {question.topic}.\n"
                "Its own output has the cause."
            )
        if "error" in reply:
            raise (LaunchTimeout if reply.get("timeout") else LaunchError)(str(reply["error"])[:LONGEST_ERROR])
        if "answer" not in reply:
            raise self._unanswered(question, deadline)
        return reply["answer"]

    def report_failure(self, error: BaseException, deadline: Deadline) -> None:
        def report() -> None:
            # torchrun's store is there before the coordinator is, which ignores what was posted before it came.
            if self._launch.agent_store:
                self._converse([_message(self._launch, error=describe_error(error))], [])
            else:
                self._post(self._client, [_message(self._launch, error=describe_error(error), gone=True)])
                self._client.count("posts", 0)

        reporting = Background(report)
        if not reporting.wait(deadline.left):
            self._withdraw(reporting, error=describe_error(error))

    def _begin(self, question: Question, deadline: Deadline) -> Pending[dict[str, Any]]:
        message, party = _message(self._launch, topic=question.topic, data=question.data), self._gather(deadline)
        if isinstance(party, Delegate):
            return Background(lambda: self._speak_for(party, message))
        if len(encoded := store.encode(message)) <= gathering.LONGEST_REQUEST and party.send_encoded(encoded):
            return _FromDelegate(party)
        party.close()
        return Background(lambda: self._speak_for(Delegate(), message))

    def _speak_for(self, party: Delegate, message: dict[str, Any]) -> dict[str, Any]:
        with contextlib.closing(party):
            try:
                reply = self._converse([message, *party.collect(gathering.SECONDS_TO_GATHER)], party.followers)
            except LaunchError as error:
                reply = {"error": str(error)}
            except RuntimeError:
                reply = {"ended": True}
            # Rank 0's reply has been handed out. Why there is none holds for the followers too.
            if "answer" not in reply and "receipt" not in reply:
                party.tell(reply)
            return reply

    def _converse(self, messages: list[dict[str, Any]], followers: list[Channel]) -> dict[str, Any]:
        """The first message is this rank's, and the others are its followers'."""
        reply: Any = {"again": True}
        while "again" in reply:
            self._slot = self._post(self._client, messages)
            # Too late to be freed by `_withdraw`.
            if self._has_withdrawn:
                return {}
            self._client.delete(*self._spent)
            self._spent = [f"post/{self._slot}", f"reply/{self._slot}"]
            reply = self._client.wait_for(f"reply/{self._slot}")
            if not isinstance(reply, dict):
                raise LaunchError("Another program wrote into the ranks' store.\nLaunch again with another port.")
        if "receipt" not in reply:
            return dict(reply)
        own, *others = self._unpack(reply["each"]) if "each" in reply else [reply] * len(messages)
        deliveries = zip(messages[1:], followers, others, strict=True)
        reached = [message["rank"] for message, follower, each in deliveries if follower.send(each)]
        self._client.enlist(str(reply["receipt"]), self._launch.rank, *reached)
        return dict(own)

    def _unpack(self, replies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        long = {key: self._client.peek(key) for key in {each["answer_at"] for each in replies if "answer_at" in each}}
        return [{"answer": long[each["answer_at"]]} if "answer_at" in each else each for each in replies]

    @staticmethod
    def _post(client: StoreClient, messages: list[dict[str, Any]]) -> int:
        slot = client.count("posts")
        client.put(f"post/{slot}", messages)
        return slot

    def _withdraw(self, waiting: Pending[Any] | None, **reason: object) -> bool:
        """Tell the coordinator why we leave, and free our thread: one that wakes as Python exits aborts the process."""

        def tell() -> None:
            client = self._client.another()
            self._post(client, [_message(self._launch, gone=True, **reason)])
            if isinstance(waiting, Background) and not waiting.wait(PARTING_SECONDS):
                self._has_withdrawn = True
                client.put(f"reply/{self._slot}", {})
                waiting.wait(PARTING_SECONDS)

        Background(tell).wait(2 * PARTING_SECONDS)
        return waiting is not None and waiting.wait(PARTING_SECONDS if isinstance(waiting, _FromDelegate) else 0)

    def _absent_coordinator(self, question: Question) -> str | None:
        looking = Background(lambda: self._client.another().peek("topic"))
        with contextlib.suppress(RuntimeError, Unreachable):
            if looking.wait(PARTING_SECONDS) and looking.result() == question.topic:
                return None
        return f"rank 0 at {question.topic}"

    def _place(self) -> str:
        return addresses.endpoint(self._client.place.host, self._client.place.port)

    def _unanswered(self, question: Question, deadline: Deadline) -> LaunchTimeout:
        return LaunchTimeout(
            f"Rank {self._launch.rank} waited {deadline.seconds:g} s for rank 0 to reach {question.topic}: the store "
            f"at {self._place()} is open, but nothing answered.\n"
            "Check that rank 0 runs and gets there too, or raise LIGHTNING_ENVS_TIMEOUT."
        )


def refuse_followers(launch: Launch, party: Delegate | Channel, error: BaseException) -> None:
    """For a rank that has found the store with others, and fails before the rendezvous."""
    with contextlib.closing(party):
        if isinstance(party, Delegate):
            party.collect(0)
            party.tell({"error": rank_failed(launch.rank, socket.gethostname(), describe_error(error))})


def _message(launch: Launch, **content: object) -> dict[str, object]:
    return {"rank": launch.rank, "size": launch.world_size, "host": socket.gethostname(), **content}
