"""Replays dead letters: it shows a dry run first, and then the progress of the real replay."""

from geowatch.api.deadletters import Job, ReplayRequest
from geowatch.text import counted
from geowatch.tui.dialogs.dialog import Dialog, Option, reason_field, relabel
from geowatch.tui.draw.letters import draw_job
from geowatch.tui.draw.lines import Line, Span, wrap
from geowatch.tui.requests import BackgroundCall, PolledResource
from geowatch.tui.session import Session

_STAGES = {
    "running": "Replaying",
    "done": "Replay finished",
    "cancelled": "Replay stopped",
    "failed": "Replay failed",
}


class ReplayProgress:
    """Starts a replay job on the exporter, and polls it until it ends."""

    def __init__(self, session: Session, topic: str) -> None:
        self.begun: BackgroundCall[Job] = BackgroundCall(session.requests)
        self.latest: PolledResource[Job] = PolledResource(
            session.requests, every=0.3, final=lambda job: job.state != "running", pausable=False
        )
        self._session = session
        self._topic = topic
        self._stopping: BackgroundCall[Job] = BackgroundCall(session.requests)

    def begin(self, request: ReplayRequest) -> None:
        self.latest.clear()
        self.begun.start(lambda: self._session.client.replay(self._topic, request))

    def follow(self) -> None:
        if self.begun.value and self.begun.value.state == "running":
            self.latest.follow(self._session.client.replay_job, self._topic, self.begun.value.id)

    @property
    def job(self) -> Job | None:
        return self.latest.value or self.begun.value

    @property
    def running(self) -> bool:
        return self.job is not None and self.job.state == "running"

    @property
    def problem(self) -> str:
        return str(self.begun.error or self.latest.error or self._stopping.error or "")

    def stop(self) -> None:
        if (job := self.job) and self.running:
            self._stopping.start(lambda: self._session.client.cancel_replay(self._topic, job.id))


class ReplayDialog(Dialog):
    """Closing this dialog does not stop the replay. The Dead letters view still shows its progress."""

    def __init__(self, session: Session, topic: str, what: str, target: ReplayRequest | Job) -> None:
        self.reason = reason_field()
        self.failing = Option("Also send dead letters that are still failing or cannot be checked")
        self.again = Option("Also send dead letters that were already replayed")
        super().__init__(session, f"Replay {what} · {topic}", "Replay", self.failing, self.again, self.reason)
        self.dry = ReplayProgress(session, topic)
        self.real = ReplayProgress(session, topic)
        self._target = target if isinstance(target, ReplayRequest) else None
        self._tried: ReplayRequest | None = None
        if isinstance(target, Job):
            self.real.begun.value = target

    @property
    def _wanted(self) -> ReplayRequest | None:
        options = {"include_failing": self.failing.value, "force": self.again.value}
        return self._target and self._target.model_copy(update=options)

    @property
    def _started(self) -> bool:
        return self.real.begun.pending or bool(self.real.job or self.real.problem)

    def write(self, width: int) -> list[Line]:
        replay = self.real if self._started else self.dry
        if replay.job is None:
            waiting = (
                "Starting…"
                if self._started
                else "Dry run: checking the dead letters against the current rules…"
            )
            return wrap(replay.problem, width, "bad") or wrap(waiting, width, "muted")
        stage = _STAGES[replay.job.state] if self._started else "Dry run: nothing has been sent"
        body = draw_job(replay.job, width)
        return [[Span(stage, "accent bold")], *body, *wrap(replay.problem, width, "bad")]

    def disabled_reason(self) -> str | None:
        if self._started:
            return self.session.refusal("write") if self.real.running else ""
        job = self.dry.job
        if job is None or job.state != "done" or self._tried != self._wanted:
            return ""
        return self.session.refusal("write") if job.sent else "Nothing to send."

    def perform(self) -> None:
        if self._started:
            self.real.stop()
        elif self._tried:
            self.real.begin(self._tried.model_copy(update={"why": self.reason.value.strip() or None}))
        self.set_focus(self.cancel)

    def on_checkbox_changed(self) -> None:
        self.on_changed()

    def sync(self) -> None:
        wanted = self._wanted
        if wanted and wanted != self._tried and not (self._started or self.dry.begun.pending):
            self._tried = wanted
            self.dry.stop()
            self.dry.begin(wanted.model_copy(update={"dry_run": True}))
        self.dry.follow()
        self.real.follow()
        if self._started:
            relabel(self.cancel, "Close")
            relabel(self.confirm, "Stop the replay")
            self.confirm.display, self.form.display = self.real.running, False
        else:
            sent = job.sent if (job := self.dry.job) and job.state == "done" else 0
            relabel(self.confirm, f"Replay {counted(sent, 'dead letter')}" if sent else "Replay")
        super().sync()

    def action_close(self) -> None:
        if self.real.begun.pending or not self.alive:
            return
        self.dry.stop()
        for replay in (self.dry, self.real):
            replay.latest.stop()
        if job := self.real.job:
            ended = f"{_STAGES[job.state]}: {counted(job.sent, 'dead letter')} sent."
            self.session.changed(
                "The replay is still running. Press J to see it." if self.real.running else ended
            )
        super().action_close()
