"""Comparing Whisper: each backend transcribes freely, then is asked what the reference was asked.

So every backend is measured on the same windows after the same text, however its own tokens fall.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from runner.audio import SAMPLE_RATE
from runner.backends.base import Backend
from runner.diagnostics.compare import version1
from runner.diagnostics.compare.excerpts import Excerpts
from runner.diagnostics.compare.fingerprints import file_digest
from runner.diagnostics.compare.record import Place, TokenSequence, digest
from runner.diagnostics.compare.recorder import Followed, OnLogits, Recorder
from runner.diagnostics.compare.sketch import Floats
from runner.diagnostics.compare.trace import STAGES, ModuleOutput, Site
from runner.diagnostics.compare.workload import WHOLE, Json
from runner.engine.sampler import Sampler, Sampling
from runner.engine.whisper import DecodingRequest, EncodedWindow, WhisperEngine, WhisperRequest
from runner.speech.context import Origin
from runner.speech.language import LanguageRequest
from runner.speech.model import DEFAULT_BATCH_SIZE, WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.scheduler import Scheduler
from runner.transcripts.segments import Segment
from runner.weights.checkpoint import Checkpoint
from runner.weights.whisper import open_whisper


@dataclass(frozen=True)
class WhisperWorkload:
    family: ClassVar[str] = "whisper"

    model: str
    recordings: Mapping[str, str]  # by case: files, which every backend reads in turn
    options: dict[str, Any] = field(default_factory=dict)  # for `transcribe`
    revision: str | None = None
    offline: bool = False
    whole: bool = False

    def open(self) -> Checkpoint:
        return open_whisper(self.model, self.revision, self.offline)

    def inputs(self) -> dict[str, Json]:
        """The files' bytes, since their samples vary a little with the machine's decoders."""
        return {name: {"audio": file_digest(path)} for name, path in self.recordings.items()}

    def shared(self) -> Json:
        usual, chosen = asdict(SpeechOptions()), asdict(SpeechOptions(**self.options))
        usual["language"] = "auto" if chosen["language"] == "auto" else None
        return {name: value for name, value in chosen.items() if value != usual[name]}

    def sources(self) -> dict[str, Json]:
        revision = {"revision": self.revision} if self.revision else {}
        return {name: {"path": path, **revision} for name, path in self.recordings.items()}

    def only(self, cases: Collection[str]) -> "WhisperWorkload":
        return replace(self, recordings={n: p for n, p in self.recordings.items() if n in cases})

    def as_version_1(self) -> tuple["WhisperWorkload", Json]:
        audio = digest([file_digest(path) for path in self.recordings.values()])
        return replace(self, whole=True), {"audio": audio, **self.shared()}

    def run(self, checkpoint: Checkpoint, backend: Backend, recorder: Recorder) -> None:
        model = WhisperModel(checkpoint, backend)
        recorder.begin(model.tokenizer.size, model.tokenizer.decode)
        run = _Run(model, model.resolved(SpeechOptions(**self.options)), recorder)
        for index, (name, path) in enumerate(self.recordings.items()):
            case, place = (WHOLE, index) if self.whole else (name, 0)
            with recorder.guard(case):
                run.compare(case, place, path)
        for record in recorder.records.values():
            if run.audio_s and not record.failure:
                record.speed = {"real_time_factor": run.busy_s / run.audio_s}


class _Answer(NamedTuple):
    tokens: list[int]
    sampling: Sampling | None  # None for a language, or where no one step decides, as among beams
    closest_call: float = 0.0  # among those


class _Run:
    def __init__(self, model: WhisperModel, options: SpeechOptions, recorder: Recorder) -> None:
        self.audio_s = self.busy_s = 0.0
        self._model, self._options, self._recorder = model, options, recorder
        # Not the model's default, which varies with the backend's memory.
        self._size = (options.batch_size or DEFAULT_BATCH_SIZE) if options.vad else 1
        networks = {True: recorder.tracer.traced(model.network), False: model.network}
        self._engines = {
            traced: WhisperEngine(network, self._size, self._size, lockstep=True)
            for traced, network in networks.items()
        }
        recorder.tracer.stage = lambda: self._engines[True].phase
        recorder.tracer.cases = lambda: [self._case]

    def compare(self, case: str, index: int, path: str) -> None:
        """`index` is the recording's among those of its case."""
        self._case = case
        answers: dict[Place, _Answer] = {}
        self._recorder.attempt(partial(self._transcribe, index, path, answers), case)
        plan = self._recorder.remaining(case)
        if plan is None:
            plan = list(self._plan(answers))
        elif plan and plan[0].place is None:
            plan = version1.placed(plan, index, path, self._model, self._options)
        own = [each for each in plan if each.place and each.place.recording == index]
        with closing(Excerpts(path, self._options, self._model)) as excerpts:
            self._follow(own, answers, excerpts, Path(path).name)

    def _transcribe(self, index: int, path: str, answers: dict[Place, _Answer]) -> None:
        """As users do, noting the engine's answers. Those that the fallback drew are left out."""
        record = self._recorder.records[self._case]
        segments: list[Segment] = []

        def note(request: WhisperRequest) -> None:
            record.drew |= not request.sampling.greedy
            if request.finish_reason in ("error", "cancelled") or not request.sampling.greedy:
                return
            channel, spans = request.window.origin
            place = Place(index, channel, spans, tuple(request.prompt), request.span, False)
            if isinstance(request, LanguageRequest):
                best = self._likeliest_language((), np.asarray(request.logits)[0])
                answers[place._replace(language=True)] = _Answer([best], None)
            elif isinstance(request, DecodingRequest):
                found = scheduler.engine.snapshot(request)
                tokens = [*found.tokens, *[self._model.tokenizer.eot] * found.ended]
                sampling = request.sampling if request.rows == 1 else None
                closest = 0.0 if sampling else request.beams.closest_call()
                answers[place] = _Answer(tokens, sampling, closest)

        scheduler = Scheduler.suited_to(self._model, self._options, alone=True)
        scheduler.engine.on_finish = note
        with closing(scheduler.add(path, self._options)) as transcriber:
            while not transcriber.done:
                scheduler.step()
                while transcriber.updates:
                    segments += transcriber.updates.popleft().segments
        if transcriber.error:
            raise transcriber.error
        record.text = "".join(segment.text for segment in segments).strip()
        words = (word for segment in segments for word in segment.words or ())
        record.word_times = [time for word in words for time in (word.start, word.end)]
        self.audio_s += transcriber.position - self._options.start_s
        self.busy_s += transcriber.timings["transcribe_s"]

    def _plan(self, answers: dict[Place, _Answer]) -> Iterator[TokenSequence]:
        """In order of time, a few windows at once: their languages, then their texts."""
        origins = sorted({_origin(place) for place in answers})
        groups = {origin: at // self._size for at, origin in enumerate(origins)}

        def turn(place: Place) -> tuple[int, bool]:
            return groups[_origin(place)], not place.language

        batch = 0
        ordered = sorted(answers, key=lambda each: (turn(each), _origin(each), each.frames or ()))
        for _, places in groupby(ordered, turn):
            for at, place in enumerate(places):
                batch += at % self._size == 0
                yield TokenSequence(digest(place), answers[place].tokens, [], place, batch)

    def _follow(
        self, plan: list[TokenSequence], answers: dict[Place, _Answer], audio: Excerpts, name: str
    ) -> None:
        """Force each batch. A window is encoded once, and kept until its last use."""
        last_use = {_origin(_place(each)): each.batch for each in plan}
        windows: dict[Origin, dict[bool, EncodedWindow]] = {}
        for batch, sequences in groupby(plan, lambda each: each.batch):
            rows = [self._row(each, answers.get(_place(each)), name) for each in sequences]
            for origin in (_origin(_place(row.sequence)) for row in rows):
                if origin not in windows:
                    mel = audio.mel(origin, keep_from=min(last_use))
                    self._trace_mel(mel)
                    windows[origin] = {traced: EncodedWindow(mel) for traced in self._engines}
            self._recorder.force(rows, partial(self._force, rows, windows))
            if written := next((row for row in rows if not _place(row.sequence).language), None):
                self._recorder.probe(self._case, partial(self._probe, written, windows))
            for origin in [each for each in windows if last_use[each] == batch]:
                del last_use[origin]
                for traced, window in windows.pop(origin).items():
                    self._engines[traced].release(window)

    def _probe(self, row: Followed, windows: dict[Origin, dict[bool, EncodedWindow]]) -> None:
        """Its window is encoded afresh, in the place that it has in the engine."""
        self._engines[True].release(window := windows[_origin(_place(row.sequence))][True])
        self._force([row], windows, True, [lambda _: None])
        self._engines[True].release(window)

    def _trace_mel(self, mel: Floats) -> None:
        site = Site(STAGES[0], "mel", "spectrogram")
        self._recorder.sketch(site, ModuleOutput(mel, 0, cases=[self._case]))
        self._recorder.note_given(self._case, hashlib.sha256(mel.tobytes()).hexdigest())

    def _row(self, sequence: TokenSequence, answer: _Answer | None, name: str) -> Followed:
        place = _place(sequence)
        label = f"{name} from {place.spans[0][0] / SAMPLE_RATE:.1f} s"
        comparable = answer and version1.is_stepwise(sequence)
        own = replace(sequence, tokens=answer.tokens) if answer and comparable else None
        label = f"the language of {label}" if place.language else label
        row = self._recorder.follow(self._case, label, sequence.given, own)
        row.sequence.place = place
        if place.language:
            row.rule = self._likeliest_language
        elif answer and answer.sampling:
            row.rule = partial(self._pick, answer.sampling)
        elif answer:
            row.closest_call = answer.closest_call
        return row

    def _force(
        self,
        rows: Sequence[Followed],
        windows: dict[Origin, dict[bool, EncodedWindow]],
        traced: bool,
        on_logits: Iterable[OnLogits],
    ) -> None:
        requests = []
        for row, report in zip(rows, on_logits, strict=True):
            place, tokens = _place(row.sequence), row.sequence.tokens
            # With the first token in the prompt, the real prompt goes whole through the prefill.
            first = int(len(place.prompt) > 1)
            forced = Sampling(forced=iter(tokens[first:]))
            prompt, window = [*place.prompt, *tokens[:first]], windows[_origin(place)][traced]
            requests.append(
                WhisperRequest(window, prompt, len(tokens) - first, forced, place.frames)
            )
            last = len(place.prompt) - 1
            requests[-1].report_logits(range(last, last + len(tokens)), report)
        self._engines[traced].run(*requests)

    def _likeliest_language(self, _: Sequence[int], logits: Floats) -> int:
        return max(self._model.tokenizer.languages.values(), key=lambda token: logits[token])

    def _pick(self, sampling: Sampling, before: Sequence[int], logits: Floats) -> int:
        """What the sampler picks after the tokens `before`."""
        backend = self._model.backend
        with backend.active():
            sampler = Sampler(backend)
            sampler.extend([sampling])
            for token in before:
                sampler.advance(np.array([token], np.int32))
            return int(sampler(backend.xp.array(logits[None])).ids.tolist()[0])


def _place(sequence: TokenSequence) -> Place:
    assert sequence.place is not None
    return sequence.place


def _origin(place: Place) -> Origin:
    return Origin(place.channel, place.spans)
