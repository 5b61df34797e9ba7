"""A connection to the runtime: its socket, its session and, once systemd holds it too, its journal."""

import _socket

from agent.hooks.nri import sockets
from agent.hooks.nri.journal import Journal
from agent.hooks.nri.session import Session


class Link:
    def __init__(self, socket: _socket.socket, session: Session) -> None:
        self.socket, self.descriptor, self.session = socket, socket.fileno(), session
        self.journal: Journal | None = None
        self.name = ""  # in systemd's store

    @property
    def can_wait(self) -> bool:
        """Whether nothing is under way that this relay had better finish."""
        return bool(self.journal and self.journal.known and not self.session.unanswered)

    def receive(self, now: float) -> bytes | None:
        if not (journal := self.journal):
            return sockets.receive(self.socket)
        journal.before_read()
        data = sockets.receive(self.socket)
        journal.after_read(data or b"", now)
        return data

    def send(self, now: float) -> None:
        if not (output := self.session.output):
            return
        if not (journal := self.journal):
            sockets.send(self.socket, output)
            return
        answers_all = self.session.has_answered_all
        journal.before_send(output, answers_all)
        sockets.send(self.socket, output)
        journal.after_send(answers_all and not output, now)
