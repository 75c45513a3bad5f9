"""Replays or dismisses dead letters. Each dialog shows a dry run first, and then the real job's progress."""

from typing import ClassVar

from textual.binding import BindingType
from textual.widget import Widget
from textual.widgets import Input

from geowatch.api.deadletters import DismissRequest, Job, ReplayRequest
from geowatch.api.repairs import parse_repairs, repairs_text
from geowatch.errors import BadInput
from geowatch.text import counted
from geowatch.tui.dialogs.dialog import MAX_REASON_CHARS, Dialog, Option, field, reason_field, relabel
from geowatch.tui.draw.letters import draw_job, outcome
from geowatch.tui.draw.lines import Line, Span, wrap
from geowatch.tui.requests import BackgroundCall, PolledResource
from geowatch.tui.session import Session

JobRequest = ReplayRequest | DismissRequest

_ENDINGS = {"done": "finished", "cancelled": "stopped", "failed": "failed"}


class JobProgress:
    """Starts a job on the exporter, and polls it until it ends."""

    def __init__(self, session: Session, topic: str) -> None:
        self.begun: BackgroundCall[Job] = BackgroundCall(session.requests)
        self.latest: PolledResource[Job] = PolledResource(
            session.requests, every=0.3, final=lambda job: job.state != "running", pausable=False
        )
        self._session = session
        self._topic = topic
        self._stopping: BackgroundCall[Job] = BackgroundCall(session.requests)

    def begin(self, request: JobRequest) -> None:
        client, topic = self._session.client, self._topic
        self.latest.clear()
        self.begun.start(
            lambda: (
                client.replay(topic, request)
                if isinstance(request, ReplayRequest)
                else client.dismiss(topic, request)
            )
        )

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


class JobDialog(Dialog):
    """Closing this dialog does not stop the job. The Dead letters view still shows its progress."""

    VERB: ClassVar[str]
    NOUN: ClassVar[str]
    CHECKING: ClassVar[str]
    NOTHING_TO_DO: ClassVar[str]
    UNCHANGED: ClassVar[str]
    reason: Input

    def __init__(self, session: Session, topic: str, what: str, running: Job | None, *fields: Widget) -> None:
        super().__init__(session, f"{self.VERB} {what} · {topic}", self.VERB, *fields)
        self.dry = JobProgress(session, topic)
        self.real = JobProgress(session, topic)
        self.real.begun.value = running
        self._tried: JobRequest | None = None

    def wanted(self) -> JobRequest | None:
        """Return the request that the form describes, or None while it is incomplete."""
        raise NotImplementedError

    @property
    def _why(self) -> str | None:
        return self.reason.value.strip() or None

    @property
    def _started(self) -> bool:
        return self.real.begun.pending or bool(self.real.job or self.real.problem)

    @property
    def _dry_result(self) -> Job | None:
        """The finished dry run of what the form says now."""
        job = self.dry.job
        return job if job and job.state == "done" and self._tried == self.wanted() else None

    def _stage(self, job: Job) -> str:
        return f"{self.VERB}ing" if job.state == "running" else f"{self.NOUN.title()} {_ENDINGS[job.state]}"

    def write(self, width: int) -> list[Line]:
        progress = self.real if self._started else self.dry
        if progress.job is None:
            waiting = "Starting…" if self._started else f"Dry run: {self.CHECKING}…"
            return wrap(progress.problem, width, "bad") or wrap(waiting, width, "muted")
        stage = self._stage(progress.job) if self._started else f"Dry run: {self.UNCHANGED}"
        body = draw_job(progress.job, width)
        return [[Span(stage, "accent bold")], *body, *wrap(progress.problem, width, "bad")]

    def disabled_reason(self) -> str | None:
        if self._started:
            return self.session.refusal("write") if self.real.running else ""
        if (job := self._dry_result) is None:
            return ""
        return self.session.refusal("write") if job.sent or job.dismissed else self.NOTHING_TO_DO

    def perform(self) -> None:
        if self._started:
            self.real.stop()
        elif self._tried:
            self.real.begin(self._tried.model_copy(update={"why": self._why}))
        self.set_focus(self.cancel)

    def on_checkbox_changed(self) -> None:
        self.on_changed()

    def on_input_changed(self) -> None:
        self.on_changed()

    def on_descendant_blur(self) -> None:
        self.on_changed()

    def sync(self) -> None:
        wanted = self.wanted()
        if wanted and wanted != self._tried and not (self._started or self.dry.begun.pending):
            self._tried = wanted
            self.dry.stop()
            self.dry.begin(wanted.model_copy(update={"dry_run": True}))
        self.dry.follow()
        self.real.follow()
        if self._started:
            relabel(self.cancel, "Close")
            relabel(self.confirm, f"Stop the {self.NOUN}")
            self.confirm.display, self.form.display = self.real.running, False
        else:
            count = job.sent + job.dismissed if (job := self._dry_result) else 0
            relabel(self.confirm, f"{self.VERB} {counted(count, 'dead letter')}" if count else self.VERB)
        super().sync()

    def action_close(self) -> None:
        if self.real.begun.pending or not self.alive:
            return
        self.dry.stop()
        for progress in (self.dry, self.real):
            progress.latest.stop()
        if job := self.real.job:
            count, verb = outcome(job)
            self.session.changed(
                f"The {self.NOUN} is still running. Press J to see it."
                if self.real.running
                else f"{self._stage(job)}: {counted(count, 'dead letter')} {verb}."
            )
        super().action_close()


class ReplayDialog(JobDialog):
    VERB, NOUN = "Replay", "replay"
    CHECKING = "checking the dead letters against the current rules"
    NOTHING_TO_DO = "Nothing to send."
    UNCHANGED = "nothing has been sent"
    BINDINGS: ClassVar[list[BindingType]] = [("p", "use_proposal")]

    def __init__(self, session: Session, topic: str, what: str, target: ReplayRequest | Job) -> None:
        self.repairs = field("Repairs: swap_axes  rename:lng=lon  set:crs=4326  reproject:EPSG:3857", 4000)
        self.failing = Option("Also send dead letters that are still failing or cannot be checked")
        self.again = Option("Also send dead letters that were already replayed or dismissed")
        self.reason = reason_field()
        fields = (self.repairs, self.failing, self.again, self.reason)
        super().__init__(session, topic, what, target if isinstance(target, Job) else None, *fields)
        self._target = target if isinstance(target, ReplayRequest) else None

    def wanted(self) -> ReplayRequest | None:
        # A repair that is half typed must not start a dry run.
        if self._target is None or self.focused is self.repairs or self._typing_error():
            return None
        repairs = parse_repairs(self.repairs.value) or None
        options = {"include_failing": self.failing.value, "force": self.again.value, "repairs": repairs}
        return self._target.model_copy(update=options)

    def _typing_error(self) -> str:
        try:
            parse_repairs(self.repairs.value)
        except BadInput as error:
            return str(error)
        return ""

    def write(self, width: int) -> list[Line]:
        error = "" if self.focused is self.repairs else self._typing_error()
        return wrap(error, width, "bad") or super().write(width)

    def disabled_reason(self) -> str | None:
        return "Press ⏎ to try the repairs." if self.focused is self.repairs else super().disabled_reason()

    def action_use_proposal(self) -> None:
        if not self._started and (job := self._dry_result) and job.proposals:
            self.repairs.value = repairs_text(job.proposals[0].repairs)
            self.on_changed()


class DismissDialog(JobDialog):
    VERB, NOUN = "Dismiss", "dismissal"
    CHECKING = "counting the dead letters"
    NOTHING_TO_DO = "Nothing to dismiss."
    UNCHANGED = "nothing has been dismissed"

    def __init__(self, session: Session, topic: str, what: str, target: ReplayRequest | Job) -> None:
        """`target` is a replay of the letters to dismiss, or a dismissal that is running."""
        self.reason = field("Why do they need no replay? Press shift+tab to type here.", MAX_REASON_CHARS)
        super().__init__(session, topic, what, target if isinstance(target, Job) else None, self.reason)
        self._request = None
        if isinstance(target, ReplayRequest):
            chosen = {name: value for name, value in target if name in DismissRequest.model_fields}
            self._request = DismissRequest(**chosen | {"why": "a dry run"})

    def wanted(self) -> DismissRequest | None:
        return self._request

    def disabled_reason(self) -> str | None:
        reason = super().disabled_reason()
        return "A reason is required." if reason is None and not (self._started or self._why) else reason
