"""An exporter whose answers a test sets, and that can be held up or taken away at any moment."""

import asyncio

from geowatch.api import deadletters as dlq
from geowatch.api.endpoint import Endpoint
from geowatch.api.model import Identity
from geowatch.api.salting import Salted
from tests.tui import scenes


def _page(letters, query):
    start = int(query.cursor or 0)
    found = [one for one in letters if query.rule in (None, one.rule)]
    end = start + query.limit
    return found[start:end], str(end) if end < len(found) else None


class Staged:
    """Stands in for the client. An answer is a value, an exception, or a function of the arguments."""

    endpoint = Endpoint("http://exporter:10190")

    def __init__(self, **answers):
        self.calls = []
        self.failure = None
        self.held = {}
        self.closed = False
        self.letters = [scenes.letter(offset) for offset in reversed(range(250))]
        salted = Salted(topic=scenes.TOPIC, version=3, entries=scenes.ENTRIES)
        self.answers = {
            "whoami": Identity(name="oncall", scopes=["read", "payloads", "write"], version="1"),
            "state": scenes.state(),
            "history": scenes.history,
            "cells": lambda topic, _limit, partition: scenes.cells(topic, partition),
            "map": b"<html>the map</html>",
            "plan": scenes.plan(),
            "preview": scenes.plan(),
            "apply": salted,
            "undo": salted,
            "salted": salted.model_copy(update={"entries": scenes.ENTRIES[1:]}),
            "adoption": scenes.adoption(),
            "changes": scenes.changes(),
            "validator": scenes.validator(),
            "refresh_areas": scenes.validator(),
            "dead_letter_topics": dlq.DeadLetterTopics(
                topics=[dlq.DeadLetterTopic(topic=scenes.DLQ, records=250)]
            ),
            "dead_letter_summary": scenes.summary(),
            "dead_letters": self._dead_letters,
            "dead_letter": lambda _topic, _partition, offset: scenes.detail(scenes.letter(offset)),
            "export_dead_letters": self._export,
            "export_dead_letter": lambda _topic, _partition, offset: self._whole(scenes.letter(offset)),
            "replay": lambda _topic, request: scenes.job(request.dry_run, "running"),
            "replay_job": lambda _topic, job: (
                scenes.job(True) if job == "dry" else scenes.job(False, "running")
            ),
            "cancel_replay": scenes.job(False, "cancelled"),
            "replays": dlq.Jobs(jobs=[]),
            **answers,
        }
        self._methods = {name: self._method(name) for name in self.answers}

    def __getattr__(self, name):
        try:
            return self._methods[name]
        except KeyError:
            raise AttributeError(name) from None

    def _method(self, name):
        async def answer(*arguments):
            self.calls.append((name, *arguments))
            await asyncio.sleep(0)
            if name in self.held:
                await self.held[name].wait()
            outcome = self.failure or self.answers[name]
            if isinstance(outcome, Exception):
                raise outcome
            return outcome(*arguments) if callable(outcome) else outcome

        return answer

    def hold(self, *names):
        """Calls of these wait until the returned event is set."""
        gate = asyncio.Event()
        self.held |= dict.fromkeys(names, gate)
        return gate

    def asked(self, name):
        return [call[1:] for call in self.calls if call[0] == name]

    def _dead_letters(self, _topic, query):
        records, following = _page(self.letters, query)
        return dlq.Page(records=records, next=following, scanned=len(records))

    def _export(self, _topic, query):
        records, following = _page(self.letters, query.model_copy(update={"limit": 100}))
        return dlq.ExportPage(records=[self._whole(one) for one in records], next=following)

    def _whole(self, letter):
        return dlq.ExportedLetter(
            **letter.model_dump(), key_base64=None, value_base64="e30=", headers_base64=[]
        )

    async def close(self):
        self.closed = True
