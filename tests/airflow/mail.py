"""A mail server on loopback, which speaks just enough SMTP to receive messages."""

import email
import email.policy
import threading
from contextlib import contextmanager
from socketserver import StreamRequestHandler, ThreadingTCPServer


class Conversation(StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            command = line[:4].upper()
            if command == b"DATA":
                self.wfile.write(b"354 go on\r\n")
                content = b"".join(iter(self.rfile.readline, b".\r\n"))
                message = email.message_from_bytes(content, policy=email.policy.default)
                self.server.inbox.append(message)
            self.wfile.write(b"221 bye\r\n" if command == b"QUIT" else b"250 ok\r\n")


@contextmanager
def mail_server():
    """The server has the messages in `inbox`, and an Airflow connection in `connection`."""
    with ThreadingTCPServer(("127.0.0.1", 0), Conversation) as server:
        options = "disable_ssl=true&disable_tls=true&from_email=airflow@example.com"
        server.connection = f"smtp://127.0.0.1:{server.server_address[1]}?{options}"
        server.inbox, server.daemon_threads = [], True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
