"""A notifier such as a team might write: it appends its message to a file."""

from pathlib import Path

from airflow.sdk import BaseNotifier


class FileNotifier(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, file, text):
        super().__init__()
        self.file, self.text = file, text

    def notify(self, context):
        with Path(self.file).open("a") as file:
            print(self.text, file=file)
