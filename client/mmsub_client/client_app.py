"""The Flower ClientApp: it hands each round to the gate."""

from collections.abc import Callable
from typing import Protocol

from flwr.app import Array, ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.check_in import CHECK_IN
from mmsub.deployment.protocol import FAREWELL
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import MAX_HEADER_BYTES, Frames
from mmsub_client.gate.store import StoreError


class Answering(Protocol):
    """A gate, or a node that finds the right one."""

    def reply(self, frames: Frames) -> Frames: ...

    def record_refusal(self, code: Code) -> None: ...


def build_client_app(
    gate_for: Callable[[Context], Answering],
    *,
    on_farewell: Callable[[Context, Frames], object] = lambda context, frames: None,
    on_check_in: Callable[[Frames], Frames] = lambda frames: [],
    stop_on: tuple[type[Exception], ...] = (),
    with_views: bool = False,
) -> ClientApp:
    """Errors in `stop_on` end the caller, with no reply. Any other becomes a code.

    `with_views` leaves large answers uncopied, which Flower's own runtimes cannot carry.
    """
    app = ClientApp()

    def code_for(error: Exception) -> Code:
        """Flower would send an exception's text to the coordinator, and it may name a patient."""
        if isinstance(error, stop_on):
            raise error
        if not isinstance(error, Refusal):
            trace = None if isinstance(error, MmsubError) else error
            log.error("Could not answer a round: %s", error, exc_info=trace)
            return Code.FAILED
        if error.code is not Code.MISSING_BUNDLE:
            log.error("Refused a round: %s", error)
        return error.code

    @app.query(FAREWELL)
    def take_leave(message: Message, context: Context) -> Message:
        try:
            on_farewell(context, _headed(message))
        except Exception as error:
            return _refusal(code_for(error), message)
        return Message(content_of([]), reply_to=message)

    @app.query(CHECK_IN)
    def check_in(message: Message, context: Context) -> Message:
        try:
            return Message(content_of(on_check_in(_headed(message))), reply_to=message)
        except Exception as error:
            return _refusal(code_for(error), message)

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        gate = None
        try:
            gate = gate_for(context)
            frames = gate.reply(frames_of(message))
            content = content_of(frames if with_views else list(map(bytes, frames)))
            return Message(content, reply_to=message)
        except Exception as error:
            code = code_for(error)
        try:
            if gate:
                gate.record_refusal(code)
        except StoreError as error:
            code = code_for(error)
        return _refusal(code, message)

    return app


def _headed(message: Message) -> Frames:
    frames = frames_of(message)
    if not frames or len(frames[0]) > MAX_HEADER_BYTES:
        raise Refusal(Code.MALFORMED)
    return frames


def _refusal(code: Code, message: Message) -> Message:
    return Message(Error(int(code), code.text), reply_to=message)


def content_of(frames: Frames) -> RecordDict:
    arrays = ArrayRecord()
    for index, frame in enumerate(frames):
        arrays[str(index)] = array = Array("uint8", (len(frame),), "bytes", b"")
        # The constructor would refuse a view.
        array.data = frame  # type: ignore[assignment]
    return RecordDict({"frames": arrays})


def frames_of(message: Message) -> Frames:
    """`array_records` would make a reference cycle, in which large frames outlive their round."""
    if not isinstance(arrays := message.content["frames"], ArrayRecord):
        raise KeyError("frames")
    return [array.data for array in arrays.values()]
