"""A fake API client. A test sets its responses, and can delay them or make them fail at any time."""

import asyncio

from geowatch.api import deadletters as dlq
from geowatch.api.endpoint import Endpoint
from geowatch.api.model import Identity
from geowatch.api.salting import AutoSalt, Salted
from tests.tui import incident


def _page(letters, query):
    start = int(query.cursor or 0)
    found = [letter for letter in letters if query.rule in (None, letter.rule)]
    end = start + query.limit
    return found[start:end], str(end) if end < len(found) else None


class FakeClient:
    """Records calls. Each answer is a value, an exception, or a function of the call's arguments."""

    endpoint = Endpoint("http://exporter:10190")

    def __init__(self, **answers):
        self.calls = []
        self.failure = None
        self.held = {}
        self.closed = False
        self.letters = [incident.letter(offset) for offset in reversed(range(250))]
        salted = Salted(topic=incident.TOPIC, version=3, entries=incident.ENTRIES)
        self.answers = {
            "whoami": Identity(
                name="oncall", scopes=["read", "payloads", "write"], version="1", cluster="eu-west"
            ),
            "state": incident.state(),
            "history": incident.history,
            "cells": lambda topic, _limit, partition, by: incident.cells(topic, partition, by=by),
            "incidents": incident.incidents(),
            "report": b"<html>the report</html>",
            "usual": incident.usual(),
            "map": b"<html>the map</html>",
            "plan": incident.plan(),
            "preview": incident.plan(),
            "apply": salted,
            "undo": salted,
            "salted": salted.model_copy(update={"entries": incident.ENTRIES[1:]}),
            "adoption": incident.adoption(),
            "switch_auto": AutoSalt(state="off", summary="auto_salt was switched off by oncall."),
            "changes": incident.changes(),
            "validator": incident.validator(),
            "refresh_areas": incident.validator(),
            "dead_letter_topics": dlq.DeadLetterTopics(
                topics=[dlq.DeadLetterTopic(topic=incident.DLQ, records=250)]
            ),
            "dead_letter_summary": incident.summary(),
            "dead_letters": self._dead_letters,
            "dead_letter": lambda _topic, _partition, offset: incident.detail(incident.letter(offset)),
            "export_dead_letters": self._export,
            "export_dead_letter": lambda _topic, _partition, offset: self._whole(incident.letter(offset)),
            "replay": lambda _topic, request: incident.job(request.dry_run, "running"),
            "replay_job": lambda _topic, job: (
                incident.job(True) if job == "dry" else incident.job(False, "running")
            ),
            "cancel_replay": incident.job(False, "cancelled"),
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
        """Make calls of these methods wait until the returned event is set."""
        gate = asyncio.Event()
        self.held |= dict.fromkeys(names, gate)
        return gate

    def calls_to(self, name):
        return [call[1:] for call in self.calls if call[0] == name]

    def _dead_letters(self, _topic, query):
        records, following = _page(self.letters, query)
        return dlq.Page(records=records, next=following, scanned=len(records))

    def _export(self, _topic, query):
        records, following = _page(self.letters, query.model_copy(update={"limit": 100}))
        return dlq.ExportPage(records=[self._whole(letter) for letter in records], next=following)

    def _whole(self, letter):
        return dlq.ExportedLetter(
            **letter.model_dump(), key_base64=None, value_base64="e30=", headers_base64=[]
        )

    async def close(self):
        self.closed = True
