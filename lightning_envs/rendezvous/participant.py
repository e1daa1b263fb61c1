"""The side of an exchange that every rank but rank 0 takes."""

import contextlib
import socket
from typing import Any

from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.launch import Launch
from lightning_envs.rendezvous import addresses, progress
from lightning_envs.rendezvous.exchange import LONGEST_ERROR, PARTING_SECONDS, Question, describe_error
from lightning_envs.rendezvous.store import StoreClient, Unreachable


class Participant:
    def __init__(self, launch: Launch, client: StoreClient) -> None:
        self._launch = launch
        self._client = client
        self._slot = 0

    def ask(self, question: Question, deadline: Deadline) -> Any:
        asking = Background(lambda: self._converse(_message(self._launch, topic=question.topic, data=question.data)))
        try:
            answered = progress.wait(asking, deadline, self._launch, lambda: self._absent_coordinator(question))
        except BaseException as error:
            self._withdraw(asking, error=describe_error(error))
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
            raise (LaunchTimeout if reply.get("timeout") else LaunchError)(str(reply["error"])[:LONGEST_ERROR])
        if "answer" not in reply:
            raise self._unanswered(question, deadline)
        return reply["answer"]

    def report_failure(self, error: BaseException, deadline: Deadline) -> None:
        def report() -> None:
            # torchrun's store is there before the coordinator is, which ignores what was posted before it came.
            if self._launch.agent_store:
                self._converse(_message(self._launch, error=describe_error(error)))
            else:
                self._post(self._client, _message(self._launch, error=describe_error(error), gone=True))
                self._client.count("posts", 0)

        reporting = Background(report)
        if not reporting.wait(deadline.left):
            self._withdraw(reporting, error=describe_error(error))

    def _converse(self, message: dict[str, object]) -> dict[str, Any]:
        reply: Any = {"again": True}
        while "again" in reply:
            self._slot = self._post(self._client, message)
            reply = self._client.wait_for(f"reply/{self._slot}")
            if not isinstance(reply, dict):
                raise LaunchError("Another program wrote into the ranks' store.\nLaunch again with another port.")
        if "answer_at" in reply:
            reply["answer"] = self._client.peek(str(reply["answer_at"]))
        if "receipt" in reply:
            self._client.enlist(str(reply["receipt"]), self._slot)
        return dict(reply)

    @staticmethod
    def _post(client: StoreClient, message: dict[str, object]) -> int:
        slot = client.count("posts")
        client.put(f"post/{slot}", message)
        return slot

    def _withdraw(self, waiting: Background[Any], **reason: object) -> bool:
        """Tell the coordinator why we leave, and free our thread: one that wakes as Python exits aborts the process."""

        def tell() -> None:
            client = self._client.another()
            self._post(client, _message(self._launch, gone=True, **reason))
            if not waiting.wait(PARTING_SECONDS):
                client.put(f"reply/{self._slot}", {})
                waiting.wait(PARTING_SECONDS)

        Background(tell).wait(2 * PARTING_SECONDS)
        return waiting.wait(0)

    def _absent_coordinator(self, question: Question) -> str | None:
        looking = Background(lambda: self._client.another().peek("topic"))
        with contextlib.suppress(RuntimeError, Unreachable):
            if looking.wait(PARTING_SECONDS) and looking.result() == question.topic:
                return None
        return f"rank 0 at {question.topic}"

    def _place(self) -> str:
        return addresses.endpoint(self._client.host, self._client.store.port)

    def _unanswered(self, question: Question, deadline: Deadline) -> LaunchTimeout:
        return LaunchTimeout(
            f"Rank {self._launch.rank} waited {deadline.seconds:g} s for rank 0 to reach {question.topic}: the store "
            f"at {self._place()} is open, but nothing answered.\n"
            "Check that rank 0 runs and gets there too, or raise LIGHTNING_ENVS_TIMEOUT."
        )


def _message(launch: Launch, **content: object) -> dict[str, object]:
    return {"rank": launch.rank, "size": launch.world_size, "host": socket.gethostname(), **content}
