"""The Flower ClientApp: it hands each round to the gate."""

from collections.abc import Callable

from flwr.app import Array, ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.protocol import FAREWELL
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import Frames
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.store import StoreError


def build_client_app(
    gate_for: Callable[[Context], Gate],
    *,
    on_farewell: Callable[[Context, Frames], None] = lambda context, frames: None,
    stop_on: tuple[type[Exception], ...] = (),
) -> ClientApp:
    """Errors in `stop_on` end the caller, with no reply. Any other becomes a code."""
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
            on_farewell(context, frames_of(message))
        except Exception as error:
            return _refusal(code_for(error), message)
        return Message(content_of([]), reply_to=message)

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        gate = None
        try:
            gate = gate_for(context)
            return Message(content_of(gate.reply(frames_of(message))), reply_to=message)
        except Exception as error:
            code = code_for(error)
        try:
            if gate:
                gate.record_refusal(code)
        except StoreError as error:
            code = code_for(error)
        return _refusal(code, message)

    return app


def _refusal(code: Code, message: Message) -> Message:
    return Message(Error(int(code), code.text), reply_to=message)


def content_of(frames: Frames) -> RecordDict:
    arrays = {
        str(index): Array("uint8", (len(frame),), "bytes", frame)
        for index, frame in enumerate(frames)
    }
    return RecordDict({"frames": ArrayRecord(arrays)})


def frames_of(message: Message) -> Frames:
    return [array.data for array in message.content.array_records["frames"].values()]
