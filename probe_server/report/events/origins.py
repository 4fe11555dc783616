"""Follows bad values through one rank's captured calls, back to where each arose.

A call does not say which earlier call made its input. So a tensor that holds a NaN or an infinity
is known again by its dtype, its counts of those, and its largest finite value, which no reshaping
changes. A spike is a result that is far larger than the same call's in the step before.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from probe_proto.codec import Label
from probe_proto.formats import FORMATS
from probe_server.report.tables import printable
from probe_server.report.wording import magnitude, several
from probe_server.verdict.outcome import CallValues, Contents, Row, Status

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
# A result has jumped if it is this many times that of the step before.
LEAST_JUMP = 4.0
_MOST_TENSORS, _MOST_ORIGINS, _MOST_JUMPS = 64, 16, 24
_MOST_SIZES = 50_000
_LONGEST_NAME = 200
_COLLECTIVES = ("c10d.", "_c10d_functional.", "c10d_functional.", "Distributed.")
_SCALERS_CHECK = "non_finite_check"


@dataclass
class CallPlace:
    """A call, as an event names it."""

    operator: str = ""
    api: str = ""
    module: str = ""
    source: str = ""
    phase: str = FORWARD
    is_collective: bool = False
    is_unread: bool = False  # Its values were not sent.

    def __str__(self) -> str:
        api = f"backward of {self.api}" if self.phase == BACKWARD and self.api else self.api
        module = self.module and f"module {self.module}"
        parts = api, module, self.source, "not read" if self.is_unread else ""
        where = ", ".join(filter(None, parts))
        return f"{self.operator} ({where})" if where else self.operator


@dataclass
class Origin:
    """The first call that had a bad value, and what became of that value in the step."""

    number: int  # Rising, in the order of the calls.
    step: int
    call: CallPlace
    # As in an event, or empty if the call only read the value, and no seen call had made it.
    cause: str = ""
    what: str = ""  # What the call did, or what it read.
    value: float | None = None
    dtype: str = ""
    # For a value that the call only read.
    previous: CallPlace | None = None
    requires_grad: bool = False
    from_host: bool = False
    in_model: bool = False  # Whether a module had computed earlier in the step.
    # For a NaN or an infinity.
    is_deliberate: bool = False  # A constant, or what a buffer held before it was written in part.
    is_harmful: bool = False  # It has become more than a mask's negative infinity.
    is_absorbed: bool = False  # The last call to read it gave finite values.
    is_result: bool = False  # It has reached a scalar, a gradient or the step's last result.
    calls_reached: int = 0
    phases: list[str] = field(default_factory=list)
    # For a spike: the result and the input that rose most, over those of the step before.
    jump: float = 0.0
    input_jump: float = 0.0
    usual: float | None = None


@dataclass
class Trace:
    """What the captured calls of one step show."""

    step: int = -1
    calls: int = 0
    is_whole: bool = False  # Whether every call that the agent can see was captured.
    follows_whole: bool = False  # Whether that holds for the step before.
    is_compared: bool = False  # Whether the sizes of the step before were at hand.
    has_scaler: bool = False
    collective: CallPlace | None = None  # The last.
    origins: list[Origin] = field(default_factory=list)
    jumps: list[Origin] = field(default_factory=list)  # Each is the greatest so far in its phase.
    enlarged: Origin | None = None  # The first call that is wrong by as much as its whole result.
    update: Origin | None = None  # The greatest jump in the optimizer of the step before.


@dataclass
class _BadTensor:
    dtype: str
    size: int
    largest: float
    counts: list[int]  # Of NaNs, and of the infinities of each sign.
    step: int
    origin: int  # Its number, or 0 for a mask.

    def holds(self, part: Contents) -> bool:
        """Whether `part` could be a slice of it."""
        fewer = all(ours >= theirs for ours, theirs in zip(self.counts, _counts(part), strict=True))
        smaller = self.size > part.size and self.largest >= part.largest
        return self.dtype == part.dtype and fewer and smaller

    def is_same(self, other: Contents) -> bool:
        ours = self.dtype, self.size, self.largest, self.counts
        return ours == (other.dtype, other.size, other.largest, _counts(other))


class Sizes:
    """Each call's largest result and inputs, in this step and the one before. It is not stored."""

    def __init__(self) -> None:
        self.before: dict[int, list[float]] = {}
        self._now: dict[int, list[float]] = {}
        self._repeats: Counter[int] = Counter()
        self._is_whole = False  # A server that has just started has missed a part of the step.

    def begin_step(self, follows_whole: bool) -> None:
        self.before = self._now if follows_whole and self._is_whole else {}
        self._now, self._repeats, self._is_whole = {}, Counter(), True

    def exchange(self, label: Label, sizes: list[float]) -> list[float] | None:
        """Note a call's sizes, and return those that it had in the step before."""
        if len(self._now) >= _MOST_SIZES:
            return None
        site = label.site
        self._repeats[name := hash((label.operator, site.api, site.backward, site.module))] += 1
        self._now[key := hash((name, self._repeats[name]))] = sizes
        return self.before.get(key)


@dataclass
class Tracer:
    """One start's calls of the step under way. The names of its fields are stored."""

    trace: Trace | None = None
    last_whole_step: int | None = None
    update: Origin | None = None
    carried: list[Origin] = field(default_factory=list)  # From the step before.
    tensors: list[_BadTensor] = field(default_factory=list)  # The latest last.
    previous: CallPlace | None = None
    in_model: bool = False
    last_result: int = 0  # The origin of the bad values in the latest floating result, if any.
    calls: int = 0

    def begin_step(self, step: int, sizes: Sizes | None) -> None:
        follows = self.last_whole_step == step - 1
        self.trace = Trace(step, follows_whole=follows, update=self.update if follows else None)
        self.previous, self.in_model, self.last_result = None, False, 0
        self.carried = [origin for origin in self.carried if origin.step == step - 1]
        kept = {origin.number for origin in self.carried}
        self.tensors = [tensor for tensor in self.tensors if tensor.origin in kept]
        if sizes is not None:
            sizes.begin_step(follows)
            self.trace.is_compared = bool(sizes.before)

    def end_step(self, is_whole: bool) -> Trace:
        trace, self.trace = self.trace, None
        assert trace is not None
        trace.is_whole, self.last_whole_step = is_whole, trace.step if is_whole else None
        self.carried = [
            replace(origin, calls_reached=0, phases=[], is_result=False) for origin in trace.origins
        ]
        self.update = next((j for j in trace.jumps[::-1] if j.call.phase == OPTIMIZER), None)
        for origin in trace.origins:
            origin.is_result |= origin.number == self.last_result
        return trace

    def add(self, label: Label, rows: list[Row], sizes: Sizes | None) -> None:
        trace, values = self.trace, rows[0].values
        assert trace is not None
        trace.calls += 1
        self.calls += 1
        call = self._place(label, rows[0])
        if call.phase == BACKWARD and self.previous and self.previous.phase == OPTIMIZER:
            self._take_for_forward(trace)
        trace.has_scaler |= _SCALERS_CHECK in call.operator
        if call.is_collective:
            trace.collective = call
        elif values is not None:
            self._follow(trace, call, rows, values)
            self._compare(trace, label, call, rows, sizes)
        self.previous = call
        self.in_model |= bool(call.module)

    def _place(self, label: Label, row: Row) -> CallPlace:
        site, phase = label.site, FORWARD
        if site.backward:
            phase = BACKWARD
        elif not site.module and self.previous and self.previous.phase != FORWARD:
            phase = OPTIMIZER
        names = label.operator, site.api, site.module, site.source
        operator, api, module, source = (printable(name[:_LONGEST_NAME]) for name in names)
        unread = row.values is None
        collective = operator.startswith(_COLLECTIVES) or (unread and "collective" in row.message)
        return CallPlace(
            operator, api, module, source, phase, collective, unread and not collective
        )

    def _take_for_forward(self, trace: Trace) -> None:
        """With no module to show it, only another backward pass reveals that one went forward."""
        for origin in () if self.in_model else (*trace.origins, *trace.jumps):
            origin.phases = [FORWARD if phase == OPTIMIZER else phase for phase in origin.phases]
            if origin.call.phase == OPTIMIZER:
                origin.call = replace(origin.call, phase=FORWARD)

    def _new(self, trace: Trace, call: CallPlace, read: Contents | None, row: Row) -> Origin:
        origin = Origin(
            self.calls, trace.step, call, previous=self.previous, in_model=self.in_model
        )
        if read is not None:
            origin.dtype, origin.requires_grad = read.dtype, read.requires_grad
            origin.from_host = read.on_host and row.device not in ("", "cpu")
        return origin

    # NaNs and infinities.

    def _follow(self, trace: Trace, call: CallPlace, rows: list[Row], values: CallValues) -> None:
        read = [(t, self._origin_of(trace, call, t)) for t in values.inputs if not t.is_finite]
        made = [tensor for tensor in values.outputs if not tensor.is_finite]
        if not made:
            if values.outputs or any("float" in row.device_dtype for row in rows):
                self.last_result = 0
                for absorbed in filter(None, (origin for _, origin in read)):
                    absorbed.is_absorbed = True
            return
        origin = self._blamed(trace, call, rows, values, read, made)
        self.last_result = origin.number if origin else 0
        if origin is not None:
            is_scalar = any(tensor.size == 1 for tensor in made)
            origin.is_harmful |= any(map(_is_harmful, made)) or (is_scalar and bool(read))
            origin.is_result |= is_scalar or call.phase == BACKWARD
            origin.is_absorbed = False
            origin.calls_reached += 1
            if call.phase not in origin.phases:
                origin.phases.append(call.phase)
            self._keep(trace, origin)
        for tensor in made:
            self.tensors = [known for known in self.tensors if not known.is_same(tensor)]
            facts = tensor.dtype, tensor.size, tensor.largest, _counts(tensor)
            self.tensors.append(_BadTensor(*facts, trace.step, self.last_result))
        del self.tensors[:-_MOST_TENSORS]

    def _origin_of(self, trace: Trace, call: CallPlace, tensor: Contents) -> Origin | None:
        """Return where an input's bad values arose, unless unseen or as a mask."""
        origins = {origin.number: origin for origin in (*self.carried, *trace.origins)}
        # Only a parameter or some state stays from the step before. The next batch is made there.
        stays = tensor.requires_grad or tensor.written
        known = [t for t in reversed(self.tensors) if stays or t.step == trace.step]
        if not tensor.largest and call.phase != BACKWARD:
            # Tensors with no finite value look alike, so pass over one that was replaced at once.
            replaced = {o.number for o in trace.origins if o.is_absorbed and o.calls_reached == 1}
            known = [t for t in known if t.origin not in replaced]
        if same := next((t for t in known if t.is_same(tensor)), None):
            return origins.get(same.origin)
        known = [t for t in known if t.step == trace.step]
        if whole := next((t for t in known if t.holds(tensor)), None):
            return origins.get(whole.origin)
        if not _is_harmful(tensor):
            return None
        # Code that we do not see has passed on a value that nothing had absorbed.
        spreading = (origins.get(t.origin) for t in known)
        return next((o for o in spreading if o and o.is_harmful and _spreads(o)), None)

    def _blamed(
        self,
        trace: Trace,
        call: CallPlace,
        rows: list[Row],
        values: CallValues,
        read: list[tuple[Contents, Origin | None]],
        made: list[Contents],
    ) -> Origin | None:
        """Return the origin of a call's bad results, or None if they are only a mask's."""
        if known := [origin for tensor, origin in read if origin and _is_harmful(tensor)]:
            return min(known, key=lambda origin: (origin.is_deliberate, origin.number))
        if entered := [tensor for tensor, _ in read if _is_harmful(tensor)]:
            tensor = min(entered, key=lambda tensor: tensor.written)
            origin = self._new(trace, call, tensor, rows[0])
            origin.what, origin.is_deliberate = _held([tensor]), tensor.written
            return origin
        origin = self._new(trace, call, None, rows[0])
        origin.dtype, gave = made[0].dtype, f"gave {_held(made)}"
        bad = [row for row in rows if row.non_finite]
        overflow = next((row for row in bad if row.overflowed is not None), None)
        is_harmful = any(map(_is_harmful, made))
        wrong = [r for r in bad if r.status.is_fault and r.metrics and r.metrics.non_finite_failing]
        if any(row.status is Status.ERROR or row.habit for row in wrong):
            origin.cause, origin.what = "kernel", f"{gave}, where the right result has none"
        elif wrong:
            origin.cause = "arithmetic"
            origin.what = f"{gave}: float32 overflows or underflows on the way to its result"
        elif known := [origin for _, origin in read if origin]:
            return min(known, key=lambda origin: origin.number)
        elif (read or values.constant == float("-inf")) and not is_harmful:
            return None
        elif values.constant is not None and values.constant != float("-inf"):
            origin.cause, origin.is_deliberate = "input", True
            origin.what = f"was given {magnitude(values.constant)} as an argument"
        elif overflow is not None and overflow.overflowed is not None:
            dtype = overflow.device_dtype.removeprefix("torch.")
            origin.cause, origin.value = "arithmetic", overflow.overflowed
            origin.what = f"overflowed: its result reaches {magnitude(origin.value)}"
            if dtype in FORMATS:
                origin.what += f", and {dtype} ends at {FORMATS[dtype].largest:.5g}"
        elif any(row.status is not Status.SKIP for row in bad):
            given = "a mask's -inf" if read else _range_of(values.inputs)
            why = (
                "invalid, as 0/0 or inf - inf is"
                if made[0].nans
                else "infinite, as 1/0 is, or beyond any dtype"
            )
            origin.cause = "arithmetic"
            origin.what = f"{gave} from {given}: the exact result is {why}"
        elif bad or all(row.status is Status.SKIP for row in rows):
            origin.cause, origin.what = "unknown", f"{gave}, and it could not be judged"
        else:  # They are in an output that holds nothing to judge, such as a workspace.
            return None
        return origin

    @staticmethod
    def _keep(trace: Trace, origin: Origin) -> None:
        if all(origin.number != known.number for known in trace.origins):
            if len(trace.origins) >= _MOST_ORIGINS:
                trace.origins.remove(min(trace.origins, key=weight))
            trace.origins.append(origin)

    # Spikes.

    def _compare(
        self, trace: Trace, label: Label, call: CallPlace, rows: list[Row], sizes: Sizes | None
    ) -> None:
        values, floating = rows[0].values, [row for row in rows if "float" in row.device_dtype]
        if values is None or not floating:
            return
        top = max(floating, key=lambda row: row.largest or 0.0)
        largest, error = top.largest or 0.0, top.metrics.max_error if top.metrics else 0.0
        is_wrong = top.status is Status.ERROR and abs(error - largest) < largest / 4
        if is_wrong and trace.enlarged is None:
            trace.enlarged = self._enlarged(trace, call, top)
        now = [largest, *(tensor.largest for tensor in values.inputs)]
        before = sizes.exchange(label, now) if sizes is not None else None
        if not before or len(before) != len(now) or not before[0]:
            return
        earlier = [jump.jump for jump in trace.jumps if jump.call.phase == call.phase]
        jump = largest / before[0]
        if jump < max([LEAST_JUMP, *(1.5 * j for j in earlier)]) or len(earlier) >= _MOST_JUMPS:
            return
        rises = [new / old if old else 0.0 for new, old in zip(now[1:], before[1:], strict=True)]
        rise, read = max(zip(rises, values.inputs, strict=True), default=(0.0, None))
        if top.status is Status.ERROR:
            origin = self._enlarged(trace, call, top)
        else:
            origin = self._new(trace, call, read, rows[0])
            origin.what = f"values up to {magnitude(read.largest)}" if read else ""
        origin.value, origin.usual, origin.jump, origin.input_jump = largest, before[0], jump, rise
        trace.jumps.append(origin)

    def _enlarged(self, trace: Trace, call: CallPlace, row: Row) -> Origin:
        origin = self._new(trace, call, None, row)
        error = magnitude(row.metrics.max_error) if row.metrics else "more than it may be"
        origin.cause, origin.value = "kernel", row.largest
        origin.what = f"gave values up to {magnitude(row.largest or 0.0)}, and is off by {error}"
        return origin


def weight(origin: Origin) -> tuple[bool, bool, int, int]:
    """Order origins by how likely each is to be what spoilt its step."""
    return origin.is_harmful, not origin.is_absorbed, origin.calls_reached, -origin.number


def _spreads(origin: Origin) -> bool:
    return not (origin.is_absorbed or origin.is_deliberate)


def _counts(tensor: Contents) -> list[int]:
    return [tensor.nans, tensor.above, tensor.below]


def _is_harmful(tensor: Contents) -> bool:
    """Negative infinities alone are what a mask holds."""
    return bool(tensor.nans or tensor.above)


def _held(tensors: list[Contents]) -> str:
    nans, infinities = (sum(t.nans for t in tensors), sum(t.above + t.below for t in tensors))
    parts = [several(nans, "NaN")] if nans else []
    if infinities:
        parts.append(f"{infinities:,} {'infinity' if infinities == 1 else 'infinities'}")
    return f"{' and '.join(parts)} in {several(sum(t.size for t in tensors), 'value')}"


def _range_of(inputs: list[Contents]) -> str:
    if not inputs:
        return "finite inputs"
    largest = max(tensor.largest for tensor in inputs)
    return f"finite inputs up to {magnitude(largest)}" if largest else "an input of zeros"
