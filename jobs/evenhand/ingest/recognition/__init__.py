"""Recognises what the settings leave unsaid about a log, for `init`, `run` and the API alike."""
